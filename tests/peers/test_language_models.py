"""GPT-2 and Llama against transformers: small random models, and then the published ones."""

import doctest
import json

import numpy as np
import pytest

import refnet
from tests.helpers import ROOT, command
from tests.models.small import FAMILIES, GPT2, IDS, LLAMA, edit_config, small, write_json
from tests.peers.conftest import gap

SMALL = {
    "gpt2": ("gpt2", GPT2),
    "gpt2-unusual": (
        "gpt2",
        GPT2
        | {"n_inner": 20, "activation_function": "gelu", "layer_norm_epsilon": 0.1}
        | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}
        | {"tie_word_embeddings": False, "reorder_and_upcast_attn": True},
    ),
    "llama": ("llama", LLAMA | {"tie_word_embeddings": True, "pad_token_id": 5}),
    "llama-unusual": (
        "llama",
        LLAMA
        | {"head_dim": 6, "attention_bias": True, "mlp_bias": True, "hidden_act": "relu"}
        | {"rms_norm_eps": 0.1, "rope_theta": 50.0},
    ),
}

pytestmark = pytest.mark.thorough  # Importing transformers alone takes seconds.


@pytest.fixture(params=SMALL)
def theirs(request, torch, transformers):
    """Every weight is random, so that a bias of 0 or a gain of 1 hides nothing."""
    model_type, settings = SMALL[request.param]
    special = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **settings, **special)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    torch.manual_seed(0)
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.4)
    return model


@pytest.fixture
def ours(theirs, tmp_path):
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="6KB")
    assert len(list((tmp_path / "theirs").glob("*.safetensors"))) > 1
    return refnet.load_pretrained(tmp_path / "theirs")


def test_logits_and_every_gradient(ours, theirs, device, torch, rng):
    model = ours.on(device)
    logits, cache = model.forward(IDS)
    dlogits = rng.normal(size=logits.shape).astype(np.float32)
    (dids,), grads = model.backward(dlogits, cache)
    expected = theirs(torch.tensor(IDS)).logits
    expected.backward(torch.tensor(dlogits))

    params = dict(theirs.named_parameters())
    assert (list(model.params), list(grads), dids) == (list(params), list(params), None)
    assert gap(logits, expected) < 1e-5
    gaps = {name: gap(grads[name], param.grad) for name, param in params.items()}
    assert max(gaps.values()) < 1e-4, gaps


def test_children_have_the_names_and_outputs_of_modules(ours, theirs, torch):
    expected, got, children = {}, {}, ours._tree().layers
    for name, module in theirs.named_modules():
        if name and name not in ours.without_counterpart:
            assert name in children or isinstance(module, torch.nn.ModuleList)
            module.register_forward_hook(lambda _, x, y, name=name: expected.update({name: y}))
    theirs(torch.tensor(IDS))

    def observed(name, forward):
        return lambda *x, **options: got.setdefault(name, forward(*x, **options))

    for name in expected:
        children[name].forward = observed(name, children[name].forward)
    ours(IDS)
    assert len(expected) > 20
    for name, y in expected.items():
        assert gap(got[name][0], y if torch.is_tensor(y) else y[0]) < 1e-5, name


def test_a_batch_generates_the_same_and_ends_the_same(ours, theirs, torch):
    free = ours.generate(IDS, 9)
    ends = [int(free[0, 9]), int(free[1, 12])]
    prompt = {"input_ids": torch.tensor(IDS), "attention_mask": torch.ones(IDS.shape, dtype=int)}
    assert free.tolist() == theirs.generate(**prompt, max_new_tokens=9).tolist()
    expected = theirs.generate(**prompt, max_new_tokens=9, eos_token_id=ends).tolist()
    assert ours.generate(IDS, 9, eos_token_id=ends).tolist() == expected


@pytest.mark.parametrize("name", SMALL)
def test_transformers_opens_a_model_that_was_built_here(name, torch, transformers, tmp_path):
    model_type, settings = SMALL[name]
    settings = {key: value for key, value in settings.items() if key != "reorder_and_upcast_attn"}
    family, _ = FAMILIES[model_type]
    model = family(**settings, initializer_range=0.4, seed=0)
    model.save_pretrained(tmp_path)
    auto = transformers.AutoModelForCausalLM
    opened, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    assert gap(model(IDS), opened(torch.tensor(IDS)).logits) < 1e-5

    model.astype("bfloat16").save_pretrained(tmp_path)
    assert auto.from_pretrained(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize("family", FAMILIES)
def test_no_setting_of_transformers_is_ignored(family, torch, transformers, tmp_path):
    """Each flag and number of their config is changed in turn. refnet must follow it or refuse."""
    small(family).save_pretrained(tmp_path)
    original = (tmp_path / "config.json").read_text()
    settings = transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    changes = {name: 2 * v for name, v in settings.items() if type(v) in (int, float)}
    changes |= {name: not v for name, v in settings.items() if type(v) is bool}
    changes |= {"is_causal": False, "return_dict": True}  # transformers fails without the latter
    followed = []
    for name, value in changes.items():
        (tmp_path / "config.json").write_text(original)
        edit_config(tmp_path, **{name: value})
        try:
            ours = refnet.load_pretrained(tmp_path)
        except ValueError as error:
            assert name in str(error) or "config.json" in str(error)  # It contradicts the weights.
            continue
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert gap(ours(IDS), theirs(torch.tensor(IDS)).logits) < 1e-5, name
        followed.append(name)
    assert len(followed) >= 8


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rotary_positions_are_refused_by_name(rope, transformers, tmp_path):
    config = transformers.LlamaConfig(**LLAMA, rope_parameters=rope | {"rope_theta": 1e4})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"rope_parameters has 'rope_type': '{rope['rope_type']}'"):
        refnet.load_pretrained(tmp_path)


@pytest.mark.parametrize("rope_theta", [None, 500.0])
@pytest.mark.parametrize("scaling", [{}, {"rope_type": "default"}, {"rope_theta": 5.0}], ids=str)
def test_rope_theta_in_several_places(rope_theta, scaling, torch, transformers, tmp_path):
    small("llama", rope_theta=rope_theta or 1e4).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    if rope_theta is None:
        del settings["rope_theta"]
    settings |= {"rope_scaling": scaling, "rope_parameters": {"rope_theta": 50.0}}
    write_json(tmp_path / "config.json", settings)
    for _ in ("as it came", "as refnet saved it"):
        ours = refnet.load_pretrained(tmp_path)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert gap(ours(IDS), theirs(torch.tensor(IDS)).logits) < 1e-5
        ours.save_pretrained(tmp_path)


def test_the_example_in_the_docs(transformers):
    example = (ROOT / "docs" / "models.md").read_text("utf-8").split("```pycon")[1].split("```")[0]
    test = doctest.DocTestParser().get_doctest(example, {}, "models.md", None, 0)
    assert doctest.DocTestRunner().run(test) == (0, 5)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_published_model(name, torch, transformers, tmp_path):
    text = "In 1843, Ada Lovelace wrote that the engine might compose “elaborate pieces” of"
    ours = refnet.load_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = [ours.tokenizer.encode(text).ids]
    with torch.no_grad():
        assert gap(ours(ids), theirs(torch.tensor(ids)).logits) < 1e-4
    expected = theirs.generate(torch.tensor(ids), max_new_tokens=20, do_sample=False)
    assert ours.generate(ids, 20).tolist() == expected.tolist()

    ours.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for sample in (text, " a  12 <|endoftext|> b"):
        assert tokenizer(sample).input_ids == ours.tokenizer.encode(sample).ids
    shown = command("generate", tmp_path, text, "--tokens", 4).stdout
    assert shown == tokenizer.decode(expected[0, : len(ids[0]) + 4]) + "\n"
    saved = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert saved.eos_token_id == theirs.generation_config.eos_token_id
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its last temporary folders
