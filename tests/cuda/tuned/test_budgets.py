"""Global traffic against the floor: each input read once, and each output written once."""

import numpy as np
import pytest

import refnet
from refnet.benchmark.workloads import workload
from refnet.cuda import to_device
from refnet.cuda.runtime.choice import current_executor
from refnet.cuda.tuned.matmul import matmul
from refnet.emulator import profile

# The layer, its options, and how many arrays of the input's size each pass has to read and write.
LAYERS = {
    "softmax": ("softmax", {}, (1, 1), (2, 1)),
    "log_softmax": ("log_softmax", {}, (1, 1), (2, 1)),
    "cross_entropy": ("softmax_cross_entropy", {}, (1, 0), (1, 1)),
    "layer_norm": ("layer_norm", {}, (1, 1), None),
    "rms_norm": ("rms_norm", {}, (1, 1), None),
    **{
        op: ("reduction", {"op": op}, (1, 0), None)
        for op in ("sum", "mean", "asum", "sumsq", "min", "max")
    },
    **{name: (name, {}, (1, 1), (2, 1)) for name in ("relu", "elu", "sigmoid", "tanh", "silu")},
    "gelu": ("gelu", {}, (1, 1), (2, 1)),
    "dropout": ("dropout", {}, (1, 1), (1, 1)),
    "swiglu": ("swiglu", {}, (2, 1), (3, 2)),
}


def profiles(name, options, shape, dtype="float32"):
    work = workload(name, shape, dtype, options).on_device()
    with profile() as forward:
        _, cache = work.layer.forward(*work.inputs, train=True)
    with profile() as backward:
        work.layer.backward(work.dy, cache)
    return forward, backward


def traffic(p, shape, itemsize=4):
    """In arrays of the input's size, without the norms' small vectors."""
    small = sum(p.arrays[name].bytes_read for name in ("weight", "bias") if name in p.arrays)
    return (p.bytes_read + p.bytes_written - small) / (itemsize * np.prod(shape))


def assert_coalesced(p, shape, waste=1.0, itemsize=4):
    nbytes = itemsize * np.prod(shape)
    large = [c for c in p.arrays.values() if c.bytes_read + c.bytes_written >= nbytes]
    assert large
    for counts in large:
        second_stage = 2 * (p.launches - 1)  # reads a sector of partial results, also called x
        assert (counts.sectors - second_stage) * 32 <= waste * (
            counts.bytes_read + counts.bytes_written
        )


@pytest.mark.parametrize("cols", [1024, 3000, 16_384, 32_768])
@pytest.mark.parametrize("label", LAYERS)
@pytest.mark.thorough
def test_rows_that_fit_in_registers(label, cols):
    name, options, *floors = LAYERS[label]
    shape = (4, cols)
    if name == "reduction":
        options = options | {"axis": 1}
    for p, floor in zip(profiles(name, options, shape), floors, strict=True):
        if floor:
            reads, writes = floor
            again = reads if reads == 2 and "softmax" in name and cols > 16_384 else 0
            assert reads + writes <= traffic(p, shape) <= 1.1 * (reads + writes) + again
            assert_coalesced(p, shape)


@pytest.mark.parametrize("label", ["softmax", "cross_entropy", "layer_norm", "sum", "tanh"])
@pytest.mark.thorough(label=["tanh"])
def test_bfloat16_moves_half_the_bytes(label):
    name, options, *floors = LAYERS[label]
    shape = (4, 1024)
    if name == "reduction":
        options = options | {"axis": 1}
    for p, floor in zip(profiles(name, options, shape, "bfloat16"), floors, strict=True):
        if floor:
            # Every thread of cross-entropy reads these two numbers, whatever the type.
            scalars = sum(p.arrays[n].bytes_read for n in ("dloss", "scale") if n in p.arrays)
            moved = traffic(p, shape, itemsize=2) - scalars / (2 * np.prod(shape))
            assert sum(floor) <= moved <= 1.1 * sum(floor)
            assert_coalesced(p, shape, itemsize=2)


def test_a_dense_target_is_read_once():
    shape = (4, 32_768)
    logits = to_device(np.ones(shape, np.float32))
    layer = refnet.SoftmaxCrossEntropy().on("cuda")
    with profile() as forward:
        _, cache = layer.forward(logits, logits)
    with profile() as backward:
        layer.backward(1.0, cache)
    assert traffic(forward, shape) <= 1.1 * 2
    assert traffic(backward, shape) <= 1.1 * 3


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norms_backward_pass(name):
    shape = (2048, 1024)
    _, backward = profiles(name, {}, shape)
    print(name, f"{traffic(backward, shape) / 3:.2f} of the floor")
    assert traffic(backward, shape) <= 1.3 * 3
    assert_coalesced(backward, shape)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 70_000), 1), ((8, 4099), 1), ((2, 20_001), 1), ((2, 256, 64), 1), ((1, 2000, 32), 1)],
)
@pytest.mark.parametrize("label", ["softmax", "log_softmax", "cross_entropy", "max"])
@pytest.mark.thorough
def test_longer_rows_odd_widths_and_a_middle_axis(label, shape, axis):
    name, options, *floors = LAYERS[label]
    options = options | {"axis": axis} | ({"end_axis": axis} if name == "reduction" else {})
    for p, floor in zip(profiles(name, options, shape), floors, strict=True):
        if floor:
            reads, writes = floor
            print(label, shape, f"{traffic(p, shape) / (reads + writes):.2f} of the floor")
            assert traffic(p, shape) <= 2 * reads + writes
            assert_coalesced(p, shape, waste=1.25)  # an odd row's 128 bytes straddle five sectors


@pytest.mark.parametrize("shape", [(32, 40_000), (64, 4099)])
@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
@pytest.mark.thorough
def test_norms_of_longer_and_odd_rows(norm, shape):
    for p, (reads, writes) in zip(profiles(norm, {}, shape), [(1, 1), (2, 1)], strict=True):
        print(norm, shape, f"{traffic(p, shape) / (reads + writes):.2f} of the floor")
        for name in ("x", "dy")[:reads]:
            # The second stage of the parameter gradients also calls its input x.
            assert p.arrays[name].bytes_read <= 4 * np.prod(shape) * (
                2 + 0.25 * (reads == 2 and name == "x")
            )


@pytest.mark.parametrize("entries", [2, 256])
def test_an_embedding_moves_each_row_once(entries):
    shape = (256, 1024)
    forward, backward = profiles("embedding", {"num_embeddings": entries}, shape)
    table = entries / 256
    assert 2 <= (forward.bytes_read + forward.bytes_written) / (4 * np.prod(shape)) <= 1.1 * 2
    print("embedding", entries, f"{traffic(backward, shape) / (1 + table):.2f} of the floor")
    assert backward.arrays["dy"].bytes_read == 4 * np.prod(shape)
    # Each thread also asks for its row's position: 8 bytes for every 32, though a warp's coincide.
    assert 1 + table <= traffic(backward, shape) <= 1.5 * (1 + table)
    assert_coalesced(forward, shape)
    assert_coalesced(backward, shape)


@pytest.mark.parametrize("shape", [(2, 4, 32, 64), (64, 1024)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dtype", "itemsize"), [("float32", 4), ("bfloat16", 2)])
@pytest.mark.thorough(dtype=["float32"], interleaved=[False])
def test_the_rotary_embedding_with_its_positions_and_frequencies(
    shape, interleaved, dtype, itemsize
):
    for p in profiles("rotary", {"interleaved": interleaved}, shape, dtype):
        assert 2 <= traffic(p, shape, itemsize) <= 1.1 * 2
        assert_coalesced(p, shape, itemsize=itemsize)


@pytest.mark.thorough
def test_one_row_of_the_rotary_embedding_shares_its_frequencies_with_no_other():
    for p in profiles("rotary", {}, (1, 1024)):
        assert traffic(p, (1, 1024)) / 2 == pytest.approx(1.5, abs=0.01)


def test_the_quantile_loss_reads_its_predictions_once():
    shape = (4096, 3)
    for p, written in zip(profiles("quantile_loss", {}, shape), (4096 + 1, 4096 * 3), strict=True):
        assert p.arrays["predictions"].bytes_read == 4 * 4096 * 3
        assert p.bytes_written == 4 * written


def test_a_causal_mask_reads_nothing_and_writes_only_what_it_hides():
    plain, causal = (profiles("attention", {"causal": c}, (2, 32, 8))[0] for c in (False, True))
    assert (plain.launches, causal.launches) == (4, 5)
    assert causal.bytes_read == plain.bytes_read
    assert causal.bytes_written - plain.bytes_written == 4 * 2 * (32 * 31 // 2)


def test_an_lstm_takes_two_launches_a_step_and_never_waits(launches, monkeypatch):
    short, long = (workload("lstm", (2, steps, 4), "float32", {}).on_device() for steps in (1, 3))
    for blocking in ("upload", "download", "synchronize"):
        monkeypatch.setattr(current_executor(), blocking, None)
    counts = []
    for work in (short, long):
        launches.clear()
        work.layer.backward(work.dy, work.layer.forward(*work.inputs)[1])
        counts.append(len(launches))
    assert counts == [8 + 4 * 1, 8 + 4 * 3]


@pytest.mark.parametrize(("size", "depth"), [(64, 32), (1536, 8)])  # the small and the large tile
@pytest.mark.parametrize("transposed", ["a", "b", "neither"])
@pytest.mark.thorough
def test_matmul_has_no_bank_conflicts(size, depth, transposed):
    a, b = np.ones((size, depth), np.float32), np.ones((depth, size), np.float32)
    flags = (transposed == "a", transposed == "b")
    with profile() as p:
        matmul(to_device(a.T if flags[0] else a), to_device(b.T if flags[1] else b), None, *flags)
    assert {"a_shared", "b_shared"} <= p.arrays.keys()
    assert p.bank_conflicts == 0
    assert p.sectors * 32 == p.bytes_read + p.bytes_written


@pytest.mark.thorough
def test_a_grn_takes_52_launches_and_never_waits(launches, monkeypatch):
    layer = refnet.GatedResidualNetwork(8, 8, 4, context_dim=2, dropout=0.1, affine=True).on("cuda")
    # Enough rows for every parameter gradient to take its second stage.
    x, context, dy = (
        to_device(np.ones(s, np.float32)) for s in [(2100, 2, 8), (2100, 2), (2100, 2, 4)]
    )
    for blocking in ("upload", "download", "synchronize"):
        monkeypatch.setattr(current_executor(), blocking, None)
    layer.backward(dy, layer.forward(x, context, train=True)[1])
    assert len(launches) == 52


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize(
    ("window", "shape"),
    [
        ((3, 2, 1), (1, 2, 112, 112)),
        ((2, 2, 0), (1, 1, 224, 224)),
        ((3, 1, 1), (1, 1, 224, 224)),
        ((7, 1, 0), (1, 512, 7, 7)),
    ],
    ids=str,
)
@pytest.mark.thorough(window=[(3, 2, 1)])
def test_pooling_reads_overlapping_windows_once(name, window, shape):
    options = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
    outputs = np.prod(refnet.create(name, **options).output_shape(shape))
    floor = 4 * (np.prod(shape) + outputs) + outputs * (name == "max_pool2d")  # with the argmax
    for p in profiles(name, options, shape):
        print(name, window, f"{(p.bytes_read + p.bytes_written) / floor:.3f} of the floor")
        assert floor <= p.bytes_read + p.bytes_written <= 1.1 * floor
        assert_coalesced(p, shape, waste=1.3)  # a tile's rows start anywhere within a sector


@pytest.mark.parametrize(
    ("shape", "train", "arrays"),
    [
        ((8, 2, 32, 32), True, (2, 3)),
        ((32, 4, 7, 7), True, (2, 3)),
        ((4, 2, 56, 56), True, (3, 5)),  # A channel of over 8,192 values is read twice.
        ((4, 2, 112, 112), False, (2, 3)),
    ],
)
@pytest.mark.thorough(train=[False])
def test_batch_norm(shape, train, arrays):
    work = workload("batch_norm2d", shape, "float32", {}).on_device()
    with profile() as forward:
        _, cache = work.layer.forward(*work.inputs, train=train)
    with profile() as backward:
        work.layer.backward(work.dy, cache)
    for p, expected in zip((forward, backward), arrays, strict=True):
        moved = (p.bytes_read + p.bytes_written) / (4 * np.prod(shape))
        assert expected <= moved <= 1.02 * expected
        assert_coalesced(p, shape, waste=1.4)  # 49 values start anywhere within a sector
