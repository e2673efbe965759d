import math
import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure
from safetensors.numpy import save_file

import refnet
from refnet import plot
from refnet._util.dtypes import as_dtype
from refnet.testing import check_activations
from refnet.testing.activations.replay import INPUT, replay
from refnet.testing.examples import examples

WIDTH = 32
BFLOAT16 = as_dtype("bfloat16")


class Block(refnet.Layer):
    def __init__(self, seed):
        self.norm = refnet.RMSNorm(WIDTH, eps=1e-5)
        self.mlp = refnet.Sequential(
            refnet.Linear(WIDTH, 64, bias_init=0.3, seed=seed),
            refnet.GELU(),
            refnet.Linear(64, WIDTH, bias_init=0.1, seed=seed + 10),
        )

    def forward(self, x, *, train=False, seed=None):
        tape = refnet.Tape(self, train, seed)
        x = tape.input(x)
        return tape.finish(x + self.mlp(self.norm(x)))


class Net(refnet.Layer):
    without_counterpart = ("rotary_emb",)

    def __init__(self):
        self.blocks = [Block(seed) for seed in range(3)]

    def forward(self, x, *, train=False, seed=None):
        tape = refnet.Tape(self, train, seed)
        x = tape.input(x)
        for block in self.blocks:
            x = block(x)
        return tape.finish(x)


def port(model, x, dtype="float32", fault=None, casts=None, gains=None):
    """Net in plain NumPy, with every step rounded to `dtype`. The fault is in block 1.

    `casts` and `gains` give some outputs, by name, another type or a wrong factor.
    """
    outputs = {}

    def keep(name, array):
        array = array * (gains or {}).get(name, 1)
        outputs[name] = array.astype(as_dtype((casts or {}).get(name, dtype)))
        return outputs[name].astype(np.promote_types(outputs[name].dtype, np.float32))

    w = {name: keep("", param) for name, param in model.params.items()}
    x = keep("", x)
    for i in range(3):
        b, bug = f"blocks.{i}", fault if i == 1 else None
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + (0.1 if bug == "eps" else 1e-5))
        h = keep(f"{b}.norm", x / rms * w[f"{b}.norm.weight"])
        bias = 0 if bug == "bias" else w[f"{b}.mlp.0.bias"]
        h = keep(f"{b}.mlp.0", h @ w[f"{b}.mlp.0.weight"].T + bias)
        erf = np.vectorize(math.erf)(h / 2**0.5).astype(h.dtype)
        tanh = np.tanh((2 / math.pi) ** 0.5 * (h + 0.044715 * h**3))
        h = keep(f"{b}.mlp.1", h / 2 * (1 + (tanh if bug == "gelu" else erf)))
        h = keep(f"{b}.mlp.2", h @ w[f"{b}.mlp.2.weight"].T + w[f"{b}.mlp.2.bias"])
        keep(f"{b}.mlp", h)
        x = keep(b, h if bug == "residual" else x + h)
    keep("", x)
    return outputs


def own_outputs(model, *inputs):
    """What hooks would keep: each child's last output."""
    parts = {}

    def keep(place, y):
        if place.part != INPUT:
            parts.setdefault(place.layer, {})[place.part] = y
        return y

    replay(model, inputs, keep)
    return {name: tuple(outputs.values()) for name, outputs in parts.items()}


@pytest.fixture(scope="module")
def model():
    return Net()


@pytest.fixture
def x(rng):
    return rng.normal(size=(1, 12, WIDTH)).astype(np.float32)


SUBSETS = {
    "all": lambda name: True,
    "leaves": lambda name: name[-4:] == "norm" or ".mlp." in name,
    "blocks": lambda name: name.count(".") == 1,
    "one": lambda name: name == "blocks.2.mlp",
    "output": lambda name: name == "",
}


def subset(theirs, which):
    return {name: array for name, array in theirs.items() if SUBSETS[which](name)}


@pytest.mark.parametrize("which", SUBSETS)
def test_a_correct_port_passes_in_its_own_type(model, x, dtype, which):
    theirs = subset(port(model, x, dtype), which)
    report = check_activations(model, (x,), theirs)
    if len(theirs) == 1 and dtype.itemsize == 2:  # It may as well be a cast of a float32 run.
        assert report.verdict == "inconclusive" and f'give dtype="{dtype}"' in str(report)
        report = check_activations(model, (x,), theirs, dtype=dtype)
    report.assert_ok()
    assert report.first_wrong is None
    coarser = "float32" if dtype == np.float64 else dtype  # the model's weights are float32
    assert report.title == f"Net's activations in {coarser}"


@pytest.mark.parametrize(
    ("fault", "dtype", "wrong"),
    [
        ("gelu", "float32", "blocks.1.mlp.1"),
        ("eps", "float32", "blocks.1.norm"),
        ("eps", "bfloat16", "blocks.1.norm"),
        ("bias", "bfloat16", "blocks.1.mlp.0"),
        ("residual", "bfloat16", "blocks.1"),
    ],
)
def test_only_the_faulty_layer_fails(model, x, fault, dtype, wrong):
    report = check_activations(model, (x,), port(model, x, dtype, fault))
    assert (report.ok, report.first_wrong) == (False, wrong)
    assert [row.name for row in report.layers if row.verdict != "ok"] == [wrong]
    with pytest.raises(AssertionError, match=f"First wrong: {wrong},"):
        report.assert_ok()


@pytest.mark.parametrize(
    ("which", "wrong"), [("blocks", "blocks.1"), ("one", "blocks.2.mlp"), ("output", "")]
)
def test_a_small_fault_shows_in_a_sparse_subset(model, x, which, wrong):
    theirs = subset(port(model, x, fault="gelu"), which)
    assert check_activations(model, (x,), theirs).first_wrong == wrong


def test_the_layers_that_were_not_seen_share_the_blame(model, x):
    theirs = port(model, x, fault="eps")
    report = check_activations(model, (x,), {n: theirs[n] for n in ("blocks.1.mlp.1", "blocks.0")})
    assert "may also lie in ['blocks.1.norm', 'blocks.1.mlp.0']" in str(report)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0.1])
def test_one_wrong_element_is_found(model, x, value):
    theirs = port(model, x, "float16")
    theirs["blocks.1.mlp.0"][0, 3, 5] += value
    report = check_activations(model, (x,), theirs)
    assert report.first_wrong == "blocks.1.mlp.0"
    assert "blocks.1.mlp.0[0, 3, 5] is" in str(report)


def test_nan_on_both_sides_is_not_a_pass(model, x):
    x[:] = np.nan
    assert check_activations(model, (x,), port(model, x)).verdict == "inconclusive"


def test_a_check_that_zeros_would_pass_is_inconclusive(rng):
    model = refnet.Sequential(refnet.LayerNorm(WIDTH))
    x = (1000 + rng.normal(size=(4, WIDTH))).astype(np.float32)  # bfloat16 has steps of 4 here
    report = check_activations(model, (x,), {"0": np.zeros(x.shape, BFLOAT16)})
    assert (report.ok, report.verdict, report.first_wrong) == (False, "inconclusive", None)


def test_zeros_fail_and_do_not_loosen_the_other_checks(model, x):
    theirs = port(model, x, fault="gelu")
    theirs["blocks.2.norm"][:] = 0
    assert check_activations(model, (x,), theirs).first_wrong == "blocks.1.mlp.1"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_widened_arrays_are_recognised(model, x, dtype):
    theirs = {name: y.astype(np.float32) for name, y in port(model, x, dtype).items()}
    report = check_activations(model, (x,), theirs)
    assert report.ok and f"holds only {dtype} values" in str(report)
    assert check_activations(model, (x,), theirs, dtype="float32").first_wrong == "blocks.0.norm"


@pytest.mark.parametrize("which", ["all", "output"])
def test_types_may_differ_between_the_weights_the_run_and_the_file(model, x, which):
    exact = subset(port(model, x), which)
    narrowed = {name: y.astype(BFLOAT16) for name, y in exact.items()}
    check_activations(model, (x,), narrowed, dtype="bfloat16").assert_ok()

    report = check_activations(model.astype("bfloat16"), (x,), exact)
    assert report.verdict == "inconclusive" and "Pass a model in float32" in str(report)

    with_rounded_weights = subset(port(model.astype("bfloat16"), x), which)
    assert "say so with dtype=" in str(check_activations(model, (x,), with_rounded_weights))
    check_activations(model, (x,), with_rounded_weights, dtype="bfloat16").assert_ok()
    check_activations(model.astype("bfloat16"), (x,), with_rounded_weights).assert_ok()


def not_ok(report):
    return {row.name: row.verdict for row in report.layers if row.verdict != "ok"}


def test_narrow_weights_excuse_only_the_layers_that_have_weights(model, x):
    narrow = model.astype("bfloat16")
    theirs = port(narrow, x, gains={"blocks.1.mlp.0": 1.001, "blocks.1.mlp.1": 1.003})
    found = not_ok(check_activations(narrow, (x,), theirs))
    assert found == {"blocks.1.mlp.0": "inconclusive", "blocks.1.mlp.1": "FAILED"}


@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("stray", ["blocks.0.mlp.0", "blocks.2.norm"])
def test_a_stray_cast_hides_no_fault_in_another_layer(model, x, stray, dtype, widened):
    for gain, fault in ((1, {}), (1.003, {"blocks.1.mlp.1": "FAILED"})):
        theirs = port(model, x, dtype, casts={stray: "bfloat16"}, gains={"blocks.1.mlp.1": gain})
        if widened:
            theirs = {name: y.astype(np.float32) for name, y in theirs.items()}
        report = check_activations(model, (x,), theirs)
        assert not_ok(report) == {stray: "inconclusive"} | fault
        assert f"It is bfloat16 in a {dtype} run" in str(report)


@pytest.mark.parametrize(
    ("which", "stray", "faulty", "advice"),
    [
        ("all", "blocks.1.mlp.0", "blocks.1.mlp.1", "has a bfloat16 input"),
        ("blocks", "blocks.2", "blocks.0", "Give their outputs too"),
    ],
)
def test_an_error_that_a_cast_may_explain_is_inconclusive(model, x, which, stray, faulty, advice):
    theirs = subset(port(model, x, casts={stray: "bfloat16"}, gains={faulty: 1.002}), which)
    report = check_activations(model, (x,), theirs)
    assert not_ok(report) == dict.fromkeys([stray, faulty], "inconclusive")
    assert advice in str(report)


@pytest.mark.parametrize("weights", ["float32", "bfloat16"])
def test_the_float32_layers_of_a_mixed_run_are_held_to_float32(x, rng, weights):
    model = Net()
    for i in range(3):
        model.params[f"blocks.{i}.norm.weight"][...] = rng.uniform(0.5, 2, WIDTH)
    casts = {name: "bfloat16" for name in port(model, x) if "mlp" in name}
    for gain, expected in ((1, {}), (1.003, {"blocks.1.norm": "FAILED"})):
        theirs = port(model.astype(weights), x, casts=casts, gains={"blocks.1.norm": gain})
        report = check_activations(model, (x,), theirs)
        assert not_ok(report) == expected
        assert report.title.endswith("in bfloat16 and float32")


def test_a_name_that_nothing_checks_is_inconclusive(model, x):
    theirs = {"blocks.0": port(model, x)["blocks.0"], "rotary_emb": np.ones(2)}
    assert not_ok(check_activations(model, (x,), theirs)) == {"rotary_emb": "inconclusive"}


@pytest.mark.thorough
def test_either_back_end_gives_the_same_report_and_nothing_is_changed(model, x):
    theirs = port(model, x, fault="eps")
    before = pickle.dumps((model, x, theirs))
    report = check_activations(model, (x,), theirs)
    assert pickle.dumps((model, x, theirs)) == before
    assert str(check_activations(model.on("cuda"), (refnet.cuda.to_device(x),), theirs)) == str(
        report
    )


@pytest.mark.thorough
@pytest.mark.parametrize("example", examples(), ids=lambda example: example.name)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_layer_passes_its_own_outputs(example, dtype):
    layer, inputs = example.build(as_dtype(dtype))
    theirs = own_outputs(layer, *inputs)
    for given in (theirs, {"": theirs[""]}):
        report = check_activations(layer, inputs, given)
        assert report.first_wrong is None, report
        assert report.ok or dtype == "bfloat16", report


def test_a_layer_may_use_any_of_numpy(rng):
    class Spectrum(refnet.Layer):
        def __init__(self):
            self.linear = refnet.Linear(WIDTH, WIDTH, seed=0)

        def forward(self, x, *, train=False, seed=None):
            y = np.einsum("ij,kj->ik", self.linear(x), x)
            return np.asarray(np.sort(np.abs(np.fft.fft(y)))), None

    model, x = Spectrum(), rng.normal(size=(16, WIDTH)).astype(np.float32)
    check_activations(model, (x,), {"": model(x)}).assert_ok()
    assert not check_activations(model, (x,), {"": model(x) * 1.0001}).ok


def test_a_child_that_is_called_twice(x):
    tanh = refnet.Tanh()
    model = refnet.Sequential(tanh, refnet.Linear(WIDTH, WIDTH, seed=0), tanh)
    first = np.tanh(x)
    last = np.tanh(first @ model.params["1.weight"].T)

    def rows(theirs):
        return [(r.label, r.verdict) for r in check_activations(model, (x,), theirs).layers]

    one, two = "0 (call 1 of 2)", "0 (call 2 of 2)"
    assert rows({"0": last}) == [(two, "ok")]
    assert rows({"0": first, "2": last}) == [(one, "ok"), ("2 (call 2 of 2)", "ok")]
    assert rows({"0": np.stack([first, last])}) == [(one, "ok"), (two, "ok")]
    assert rows({"0": [first, last * 1.001]}) == [(one, "ok"), (two, "FAILED")]
    with pytest.raises(ValueError, match="'0' has 3 outputs; expected 2, one for each call"):
        rows({"0": [first, last, last]})


class Residual(refnet.Layer):
    def __init__(self):
        self.linear, self.relu = refnet.Linear(WIDTH, WIDTH, seed=0), refnet.ReLU()

    def forward(self, x, *, train=False, seed=None):
        tape = refnet.Tape(self, train, seed)
        x = tape.input(x)
        return tape.finish(self.relu(self.linear(x) + x))


@pytest.mark.parametrize("relu_is_in_place", [False, True])
@pytest.mark.parametrize(("gain", "wrong"), [(1, None), (1.001, "linear"), (-1, "linear")])
def test_an_array_that_was_changed_in_place_is_still_judged(x, relu_is_in_place, gain, wrong):
    model = Residual()
    y = gain * x @ model.params["linear.weight"].T
    theirs = {"linear": y}
    y += x
    theirs["relu"] = np.maximum(y, 0, out=y if relu_is_in_place else None)
    report = check_activations(model, (x,), theirs)
    assert (report.ok, report.first_wrong) == (wrong is None, wrong)
    if gain > 0:
        assert "linear (overwritten)" in str(report) and "Clone it in the hook" in str(report)


def test_a_missing_relu_and_shifted_names_are_not_taken_for_changes_in_place(model, x):
    residual = Residual()
    y = x @ residual.params["linear.weight"].T
    assert check_activations(residual, (x,), {"linear": y, "relu": y + x}).first_wrong == "relu"
    shifted = {"blocks.0": port(model, x)["blocks.1"]}
    assert check_activations(model, (x,), shifted).first_wrong == "blocks.0"


def test_each_output_of_a_tuple_is_judged(x):
    model = refnet.Sequential(refnet.LSTM(WIDTH, 8, seed=0))
    y, h, c = model(x)
    report = check_activations(model, (x,), {"0": (y, (h[None], 2 * c[None]))})  # as PyTorch nests
    assert [row.verdict for row in report.layers] == ["ok", "ok", "FAILED"]


def test_an_output_that_the_batch_shares_may_be_repeated():
    model = refnet.GPT2(vocab_size=5, n_positions=4, n_embd=8, n_layer=1, n_head=2, seed=0)
    ids, table = np.array([[1, 2, 3], [4, 0, 1]]), model.params["transformer.wpe.weight"]
    assert check_activations(model, (ids,), {"transformer.wpe": table[[[0, 1, 2]] * 2]}).ok
    assert not check_activations(model, (ids,), {"transformer.wpe": table[[[1, 2, 3]] * 2]}).ok
    with pytest.raises(ValueError, match=r"has shape \(2, 3, 8\); expected \(1, 3, 8\)"):
        check_activations(model, (ids,), {"transformer.wpe": table[[[0, 1, 2], [1, 2, 3]]]})


def test_what_hooks_keep_is_taken_as_it_is(model, x):
    theirs = port(model, x)
    plain = check_activations(model, (x,), theirs)
    theirs |= {
        "blocks.0": (theirs["blocks.0"], None, np.ones(3)),
        "blocks.1": [theirs["blocks.1"]],
        "blocks.2": np.asfortranarray(theirs["blocks.2"][0]).astype(">f4"),
        "": {"loss": np.float32(2), "logits": theirs[""], "past_key_values": object()},
        "rotary_emb": (np.ones(2), np.ones(2)),
    }
    report = check_activations(model, (x,), theirs)
    assert report.layers == plain.layers
    assert "Not judged, since the model makes no such output: ['rotary_emb']" in str(report)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.safetensors", lambda path, arrays: save_file(arrays, path)),
        ("a.npz", lambda path, arrays: np.savez_compressed(path, **arrays)),
        ("bits.npz", lambda path, a: np.savez(path, **{n: y.view("u2") for n, y in a.items()})),
    ],
)
def test_a_file_gives_the_same_report_as_a_dict(model, x, tmp_path, name, write):
    theirs = port(model, x, "bfloat16", "bias")
    write(tmp_path / name, theirs)
    report = check_activations(model, (x,), tmp_path / name)
    assert report == check_activations(model, (x,), theirs)

    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-50])
    with pytest.raises(ValueError, match=f"{name}' is not a whole"):
        check_activations(model, (x,), str(tmp_path / name))


def test_nothing_is_unpickled(model, x, tmp_path):
    np.savez(tmp_path / "objects.npz", **{"blocks.0": np.array([{}], object)})
    for name in ("pickle.npz", "pickle.pt"):
        (tmp_path / name).write_bytes(pickle.dumps(port(model, x)))
    for name in ("objects.npz", "pickle.npz", "pickle.pt"):
        with pytest.raises(ValueError, match=f"{name}' (is not a whole|should end in)"):
            check_activations(model, (x,), tmp_path / name)


@pytest.mark.parametrize(
    ("theirs", "error", "message"),
    [
        ({"blocks.1.mpl": 0}, ValueError, "no layer 'blocks.1.mpl'; did you mean 'blocks.1.mlp'?"),
        ({"module.blocks.1": 0}, ValueError, "did you mean 'blocks.1'?"),
        ({"1.norm": 0}, ValueError, "did you mean 'blocks.1.norm'?"),
        ({"blocks.7.dropout": 0}, ValueError, "no layer 'blocks.7.dropout'"),
        ({}, ValueError, "no output of a layer that the model calls"),
        ({"rotary_emb": 0}, ValueError, "no output of a layer that the model calls"),
        ({"blocks.0": np.ones((32, 12))}, ValueError, "has shape (32, 12); expected (1, 12, 32)"),
        ({"blocks.0": None}, TypeError, "'blocks.0' is None; expected an array of numbers"),
        ({0: 0}, TypeError, "has the key 0; expected a name"),
        ([], TypeError, "theirs is a list; expected a dict"),
        ("missing.npz", FileNotFoundError, "missing.npz"),
    ],
)
def test_bad_input_gets_one_clear_line(model, x, theirs, error, message):
    with pytest.raises(error) as raised:
        check_activations(model, (x,), theirs)
    assert message in str(raised.value) and "\n" not in str(raised.value)


def test_the_plot_marks_the_first_wrong_layer(model, x):
    report = check_activations(model, (x,), port(model, x, fault="eps"))
    ax = plot.activation_errors(report, Figure().subplots())
    (crosses,) = (line for line in ax.lines if line.get_marker() == "X")
    (position,) = crosses.get_xdata()
    assert ax.get_xticklabels()[position].get_text() == "blocks.1.norm"
    (dots,) = (line for line in ax.lines if line.get_marker() == "o")
    assert list(dots.get_ydata()) == [row.error for row in report.layers if row.verdict == "ok"]
    assert ax.get_title().endswith("first wrong: blocks.1.norm")
