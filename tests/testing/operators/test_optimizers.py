"""The oracle on optimisers' steps and clipping. Each fault is one edit of a correct function."""

import inspect
import json
from functools import cache

import numpy as np
import pytest

import refnet
from benchmarks.mutation.mutator import mutants
from refnet.core.backends import backend_named
from refnet.cpu.optim import adam_step
from refnet.cuda import to_device
from refnet.testing import check_implementation, list_cases, oracle
from tests.helpers import command
from tests.testing.shared import remembered_reference

OPTIONS = {
    "sgd": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1},
    "adam": {"weight_decay": 0.01},
    "adamw": {},
    "clip_grad_norm": {},
}


def sgd(w, g, v):
    v = 0.9 * v + (g + 0.1 * w)
    return w - 0.1 * v, v


def adam(w, g, m, v, t):
    g = g + 0.01 * w
    m = m + 0.1 * (g - m)
    v = 0.999 * v + 0.001 * g**2
    size = 1e-3 / (1 - 0.9**t)
    return w - size * m / (np.sqrt(v) / (1 - 0.999**t) ** 0.5 + 1e-8), m, v


def adamw(w, g, m, v, t):
    """In place, and with the constants in the arrays' type, as most CUDA kernels have them."""
    b1, b2, lr, eps = np.array([0.9, 0.999, 1e-3, 1e-8], w.dtype)
    m[:] = b1 * m + (1 - b1) * g
    v[:] = b2 * v + (1 - b2) * g * g
    m_hat, v_hat = m / (1 - b1**t), v / (1 - b2**t)
    update = lr * (m_hat / (np.sqrt(v_hat) + eps) + 0.01 * w)
    w -= update


def clip_grad_norm(*grads):
    norm = np.sqrt(sum(np.sum(g * g) for g in grads))
    return [g * min(1, 1 / norm) for g in grads], norm


def edited(name, old, new):
    source, namespace = inspect.getsource(globals()[name]), {"np": np}
    assert source.count(old) == 1
    exec(source.replace(old, new), namespace)
    return namespace[name]


def in_float32(function):
    """A kernel for 16-bit arrays, which computes in float32."""

    def kernel(*arguments):
        wide = [x if isinstance(x, int) else x.astype(np.float32) for x in arguments]
        results, dtype = function(*wide) or (wide[0], *wide[2:4]), arguments[0].dtype
        if isinstance(results[0], list):
            return [g.astype(dtype) for g in results[0]], results[1]
        return [x.astype(dtype) for x in results]

    return kernel


@cache
def small_cases(name, dtype, outputs):
    sizes = {"tensors": 3, "elements": [4, 5, 32, 33]} if name == "clip_grad_norm" else {}
    return list_cases(name, dtype, OPTIONS[name], sizes=sizes, outputs=outputs, max_width=33)


def check(name, function, dtype="float32", outputs=None, cases=None, **keywords):
    cases = cases or small_cases(name, dtype, outputs)
    function = in_float32(function) if cases[0].dtype.itemsize == 2 else function
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracle, "expected_of_case", remembered_reference)
        return check_implementation(name, function, cases=cases, **keywords)


@pytest.mark.exhaustive(dtype=["float32"], name=["sgd", "adamw"])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_correct_function_passes_every_case(name, dtype):
    cases = list_cases(name, dtype, OPTIONS[name], max_width=None if dtype == "float32" else 1025)
    check(name, globals()[name], cases=cases).assert_ok()


HATS = "m / (1 - b1**t), v / (1 - b2**t)"
FAULTS = [
    ("adamw", HATS, "m, v", "without bias correction"),
    ("adamw", HATS, "m / (1 - b1**t), v", "second moment's bias"),
    ("adamw", HATS, HATS.replace("**t", "**(t + 1)"), "next step's"),
    ("adamw", HATS, HATS.replace("**t", "**(t - 1)"), "last step's"),
    ("adamw", HATS, HATS.replace("**t", "**(t % 256)"), "many steps have been taken"),
    ("adamw", "(np.sqrt(v_hat) + eps)", "np.sqrt(v_hat + eps)", "eps inside the root"),
    ("adamw", "(np.sqrt(v_hat) + eps)", "(v**0.5 + eps) * (1 - b2**t) ** 0.5", "eps added before"),
    ("adamw", " + eps)", ")", "eps=0.0"),
    ("adamw", "    m[:] =", "    g = g + 0.01 * w; w *= 1 + lr / 100\n    m[:] =", '"adam" meant'),
    ("adamw", "w -= update", "n = w.size // 4 * 4; w.flat[:n] -= update.flat[:n]", "multiple of 4"),
    ("adam", "g = g + 0.01 * w", "w = w * (1 - 1e-5)", '"adamw" meant'),
    ("sgd", "+ (g", "+ 0.1 * (g", "multiplied by 1 − momentum"),
    ("sgd", "0.1 * v,", "0.1 * (g + 0.1 * w + 0.9 * v),", "Nesterov"),
    ("sgd", "(g + 0.1 * w)", "g; w = 0.99 * w", "decoupled"),
    ("clip_grad_norm", "1 / norm", "1 / np.linalg.norm(g)", "each tensor by its own norm"),
    ("clip_grad_norm", "min(1, 1 / norm)", "(1 / norm)", "scaling up"),
    ("clip_grad_norm", "np.sqrt(sum(np.sum(g * g)", "(sum(np.linalg.norm(g)", "tensors' norms"),
    ("clip_grad_norm", "], norm", "], np.minimum(norm, 1)", "norm after clipping"),
    ("clip_grad_norm", "np.sum(g * g)", "np.sum((g * g)[:32])", "elements > 32"),
    ("clip_grad_norm", "np.sum", "np.nansum", "holds NaN"),
    ("clip_grad_norm", "min(1, 1 / norm)", "min(1, norm) / norm", "the gradient is 0"),
]


@pytest.mark.parametrize(("name", "old", "new", "hint"), FAULTS, ids=[f[-1] for f in FAULTS])
def test_a_fault_fails_and_is_named(name, old, new, hint):
    report = check(name, edited(name, old, new))
    assert report.failures
    assert hint in " ".join(report.hints)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_fault_fails_in_16_bits_too(dtype):
    reports = {hint: check(name, edited(name, old, new), dtype) for name, old, new, hint in FAULTS}
    assert [hint for hint, report in reports.items() if not report.failures] == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OPTIONS)
def test_mutants_fail(name):
    """These faults come from the mutation benchmark's rules, and nobody chose them."""
    changed = list(mutants(globals()[name]))
    survivors = [mutant.after for mutant in changed if check(name, mutant.function).ok]
    assert len(changed) > 10
    # 1% more of AdamW's default decay moves a weight by 1e-7 of itself, as rounding may.
    assert ["0.0101 * w" in code for code in survivors] == [True] * (name == "adamw")


def test_squares_that_are_taken_in_float16_fail():
    options = {"compute": "float16", "max_width": 4, "sizes": {"tensors": 3}}
    report = check_implementation("clip_grad_norm", clip_grad_norm, None, "float16", **options)
    assert "large-sum" in {failure.case.kind for failure in report.failures}


@pytest.mark.exhaustive
def test_refnets_own_kernel_and_clipping_pass():
    def step(*arguments):
        arrays = map(to_device, arguments[:4])
        return backend_named("cuda").run(
            adam_step, *arrays, 1e-3, (0.9, 0.999), 1e-8, arguments[4], 0.01, True
        )

    def clip(*grads):
        clipped, norm = refnet.clip_by_global_norm(dict(enumerate(grads)), 1)
        return list(clipped.values()), norm

    check("adamw", step, strict=True).assert_ok()
    check("clip_grad_norm", clip, strict=True).assert_ok()


def test_pytorchs_offset_is_a_convention():
    report = check("clip_grad_norm", edited("clip_grad_norm", "/ norm", "/ (norm + 1e-6)"), "f8")
    assert (report.ok, report.conventions) == (True, ["norm plus 1e-6"])


def test_what_a_function_may_return_and_change():
    def clip_in_place(*grads):
        clipped, norm = clip_grad_norm(*grads)
        for grad, new in zip(grads, clipped, strict=True):
            grad[...] = new
        return norm

    check("clip_grad_norm", clip_in_place).assert_ok()
    check("clip_grad_norm", lambda *grads: (*grads, clip_in_place(*grads))).assert_ok()
    check("clip_grad_norm", lambda *g: clip_grad_norm(*g)[0], outputs="output").assert_ok()
    check("adam", lambda *x: adam(*x)[0], outputs="output").assert_ok()
    check("sgd", lambda *x: sgd(*x)[::-1], outputs=("momentum_buffer", "output")).assert_ok()
    check_implementation("sgd", lambda w, g: w - 1e-3 * g, max_width=8).assert_ok()

    assert not check("adamw", lambda *x: None).ok
    assert "exp_avg is missing" in str(check("adam", lambda *x: adam(*x)[0]))
    clearing = edited("adamw", "w -= update", "w -= update; g[:] = 0")
    assert "changed its argument input 1" in str(check("adamw", clearing))


def test_the_code_in_a_report_builds_the_failing_arguments():
    report, names = check("adamw", edited("adamw", HATS, "m, v")), {}
    text = str(report)
    exec(text[text.index("import numpy") :], names)
    *arrays, step = report.failures[0].case.arguments
    assert (names["x4"], names["x3"].tolist()) == (step, arrays[3].tolist())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"backward": adamw}, "adamw has no backward pass"),
        ({"options": {"amsgrad": True}}, "has no option 'amsgrad'; expected some of lr, betas"),
        ({"options": {"betas": (0.9, 1)}}, "betas is 1; expected a number from 0"),
        ({"sizes": {"elements": 2**30}}, "adamw is too large with these sizes"),
    ],
)
def test_a_mistake_in_the_call_is_no_verdict(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_implementation("adamw", adamw, **keywords)


def test_a_users_layer_keeps_its_name(monkeypatch):
    monkeypatch.setitem(refnet.LAYERS, "adam", refnet.Tanh)
    check_implementation("adam", np.tanh, max_width=3, skip="many-rows").assert_ok()


def test_the_check_command():
    call = ("check", "adamw", f"{__name__}:adamw", "--max-width", 8)
    assert command(*call, "--option", "betas=(0.9, 0.999)").exit_code == 0
    done = command(*call, "--option", "eps=1e-6")
    assert (done.exit_code, "eps=1e-08" in done.output) == (1, True)


@pytest.mark.parametrize(
    ("name", "size"), [("adam", "elements=5"), ("clip_grad_norm", "tensors=2")]
)
def test_export_and_verify(name, size, tmp_path):
    options = [f"--option={key}={value}" for key, value in OPTIONS[name].items()]
    done = command("export", name, tmp_path, "--size", size, "--max-width", 5, *options)
    assert done.exit_code == 0
    for case in json.loads((tmp_path / "manifest.json").read_text())["cases"]:
        folder = tmp_path / case["name"]
        arrays = [np.load(folder / file["file"]) for file in case["inputs"]]
        with np.errstate(all="ignore"):
            first, *rest = globals()[name](*(x if x.ndim else int(x) for x in arrays))
        results = [*first, *rest] if isinstance(first, list) else [first, *rest]
        for result, array in zip(case["results"], results, strict=True):
            np.save(path := folder / f"{result['stem']}.npy", array)
    assert command("verify", tmp_path).exit_code == 0
    np.save(path, array * 1.01)
    assert command("verify", tmp_path).exit_code == 1
