"""check_activations on transformers itself, and on transformers with a fault put into it."""

import importlib
import re
from functools import cache

import pytest

import refnet
from refnet.testing import check_activations
from tests.helpers import ROOT, command
from tests.peers.conftest import peer

torch, _ = peer("torch"), peer("transformers")
bench = importlib.import_module("benchmarks.activations")

pytestmark = pytest.mark.thorough

FAULTS = [(family, fault) for family, faults in bench.FAULTS.items() for fault in faults]

# These move an output by about one rounding or less: GPT-2's eps by 9e-6 / (2 * 8e-4), or 0.6%.
BELOW_BFLOAT16 = {("gpt2", "eps 1e-6"), ("gpt2", "exact GELU"), ("resnet", "eps 1e-3")}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A family's folder, model and input."""

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        x = bench.save_small(family, folder)
        return folder, refnet.load_pretrained(folder), x

    return make


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("family", "attention"),
    [(f, a) for f in ("gpt2", "llama") for a in ("eager", "sdpa")] + [("resnet", None)],
)
def test_transformers_passes(small, family, attention, dtype):
    folder, model, x = small(family)
    # `to` rounds the rotary frequencies too, where loading in that type keeps them in float32.
    theirs = bench.collect(
        bench.load_peer(family, folder, "float32", attention).to(getattr(torch, dtype)), x
    )
    for subset in bench.subsets(theirs).values():
        # One array does not show the type of the layers before it.
        report = check_activations(model, (x,), subset, dtype=dtype if len(subset) == 1 else None)
        assert report.ok and report.title.endswith(f"in {dtype}"), report


@pytest.mark.parametrize("family", bench.SMALL)
def test_autocast_passes(small, family):
    folder, model, x = small(family)
    with torch.autocast("cpu", torch.bfloat16):
        theirs = bench.collect(bench.load_peer(family, folder, "float32"), x)
    check_activations(model, (x,), theirs).assert_ok()


def test_a_bfloat16_model_may_keep_its_norms_and_logits_in_float32(small):
    folder, model, x = small("llama")
    llama = bench.load_peer("llama", folder, "bfloat16")
    for name, module in llama.named_modules():
        if name.endswith(("norm", "lm_head")):
            module.float()
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, args: args[0].to(module.weight.dtype))
    report = check_activations(model, (x,), bench.collect(llama, x))
    assert report.ok and report.title.endswith("in bfloat16 and float32"), report


@pytest.mark.parametrize(("family", "fault"), FAULTS)
def test_a_fault_is_placed_in_float32_from_any_subset(small, family, fault):
    (folder, model, x), (plant, where, child) = small(family), bench.FAULTS[family][fault]
    theirs = bench.collect_with(plant, where, bench.load_peer(family, folder, "float32"), x)
    found = {
        k: check_activations(model, (x,), v).first_wrong for k, v in bench.subsets(theirs).items()
    }
    blocks = list(bench.subsets(theirs)["blocks"])
    block = next((name for name in blocks if where.startswith(f"{name}.")), blocks[0])
    assert found == {"all": where + child, "blocks": block, "logits": ""}


@pytest.mark.parametrize(("family", "fault"), FAULTS)
def test_a_fault_is_placed_in_bfloat16_unless_it_is_below_its_rounding(small, family, fault):
    (folder, model, x), (plant, where, child) = small(family), bench.FAULTS[family][fault]
    theirs = bench.collect_with(plant, where, bench.load_peer(family, folder, "bfloat16"), x)
    wrong = None if (family, fault) in BELOW_BFLOAT16 else where + child
    assert check_activations(model, (x,), theirs).first_wrong == wrong


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("relu_is_in_place", [False, True])
def test_a_resnet_needs_no_clones(small, dtype, relu_is_in_place):
    folder, model, x = small("resnet")
    resnet = bench.load_peer("resnet", folder, dtype)
    for module in resnet.modules():
        if isinstance(module, torch.nn.ReLU):
            module.inplace = relu_is_in_place
    report = check_activations(model, (x,), bench.collect(resnet, x, clone=False))
    assert report.ok and "layer.1.normalization (overwritten)" in str(report), report

    norm = f"{bench.STAGE}.layer.1.normalization"
    bench.dropped_bias(resnet.get_submodule(norm))
    assert check_activations(model, (x,), bench.collect(resnet, x, clone=False)).first_wrong == norm


def test_the_input_of_the_projection_clears_it_of_the_attention_s_fault(small):
    (folder, model, x), name = small("llama"), "model.layers.0.self_attn"
    llama, extra = bench.load_peer("llama", folder, "float32"), {}
    llama.get_submodule(f"{name}.o_proj").register_forward_pre_hook(
        lambda module, args: extra.update({f"{name}.sdpa": args[0]})
    )
    theirs = bench.collect_with(bench.alternating_heads, name, llama, x)
    verdicts = {r.name: r.verdict for r in check_activations(model, (x,), theirs | extra).layers}
    assert (verdicts[f"{name}.sdpa"], verdicts[f"{name}.o_proj"]) == ("FAILED", "ok")


def test_the_lines_in_the_docs_pass_distilgpt2(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "activations.md").read_text("utf-8")
    collect, save = re.findall(r"```py\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    exec(collect + save, names := {})
    assert names["report"].ok and len(names["report"].layers) == 79, names["report"]

    # The rest costs less with a small model.
    bench.save_small("llama", "small")
    lines = re.sub(r"\[\[.*\]\]", "[[5, 3, 8]]", collect + save)
    exec(lines.replace(bench.MODELS["gpt2"], "small"), {})
    done = command("activations", "small", "theirs.safetensors")
    assert done.exit_code == 0 and "model.layers.1.self_attn " in done.output, done.output
