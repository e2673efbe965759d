"""The settings of generation_config.json: their text beside transformers', and what is refused."""

import json

import numpy as np
import pytest

from refnet import load_pretrained
from refnet.models.generation import GENERATION_SETTINGS, GenerationConfig
from refnet.models.sampling import Sampler
from tests.models.small import IDS, edit_config, reciting, small, write_json
from tests.peers.conftest import peer

GENERATION = "generation_config.json"
with_transformers = pytest.mark.thorough  # Importing it alone takes seconds.


def their_text(folder, **options):
    torch, auto = peer("torch"), peer("transformers").AutoModelForCausalLM
    ids, model = torch.tensor(IDS), auto.from_pretrained(folder)
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, do_sample=False, **options).tolist()


def with_settings(model, **settings):
    model.files = {GENERATION: json.dumps(settings).encode()}
    return model


# Each case is made from the tokens that the first prompt gets without it, so that it takes effect.
CHANGES = {
    "penalty": lambda new: {"repetition_penalty": 3.0},
    "reward": lambda new: {"repetition_penalty": 0.2},
    "no token twice": lambda new: {"no_repeat_ngram_size": 1},
    "no pair twice": lambda new: {"no_repeat_ngram_size": 2},
    "suppress": lambda new: {"suppress_tokens": [new[1], 999]},
    "suppress first": lambda new: {"begin_suppress_tokens": [new[0]]},
    "bad words": lambda new: {"bad_words_ids": [[7, new[0]], [new[3]]]},
    "bad end": lambda new: {"bad_words_ids": [[new[1]]], "eos_token_id": new[1]},
    "ends": lambda new: {"eos_token_id": [new[2], 36], "pad_token_id": 4},
    "min_length": lambda new: {"eos_token_id": new[0], "min_length": 9},
    "min_new_tokens": lambda new: {"eos_token_id": new[0], "min_new_tokens": 2, "min_length": 15},
    "max_length": lambda new: {"max_length": 11},
    "max_new_tokens": lambda new: {"max_new_tokens": 2, "max_length": 11},
}


@with_transformers
@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize("file", [GENERATION, "config.json"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_setting_changes_the_text_as_in_transformers(change, file, tmp_path):
    model = small("gpt2")
    model.save_pretrained(tmp_path)
    plain = model.generate(IDS).tolist()
    settings = CHANGES[change](plain[0][IDS.shape[1] :])
    if file == GENERATION:
        write_json(tmp_path / file, settings)
    else:
        edit_config(tmp_path, **settings)
    assert load_pretrained(tmp_path).generate(IDS).tolist() == their_text(tmp_path) != plain


@with_transformers
@pytest.mark.parametrize("settings", [{}, {"eos_token_id": None}])
def test_generation_config_json_replaces_all_of_config_json(settings, tmp_path):
    plain = small("llama").generate(IDS, 9).tolist()
    small("llama", eos_token_id=plain[0][7]).save_pretrained(tmp_path)
    edit_config(tmp_path, repetition_penalty=3.0)
    write_json(tmp_path / GENERATION, settings)
    got = load_pretrained(tmp_path).generate(IDS, 9).tolist()
    assert got == their_text(tmp_path, max_new_tokens=9) == plain


@with_transformers
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_special_tokens_that_config_json_leaves_out(family, tmp_path):
    transformers = peer("transformers")
    small(family).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path / "config.json", {k: v for k, v in stored.items() if "token_id" not in k})
    for _ in ("as it came", "as refnet saved it"):
        ours = load_pretrained(tmp_path)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        for name in ("bos_token_id", "eos_token_id"):
            assert getattr(ours.config, name) == getattr(theirs.config, name) is not None
        # The token that transformers assumes ends no text.
        assert theirs.generation_config.eos_token_id is None
        assert ours._generation_config(is_sampling=False).eos_token_id == ()
        ours.save_pretrained(tmp_path)


@with_transformers
def test_every_setting_of_transformers_is_known_and_its_defaults_are_followed():
    theirs = peer("transformers").GenerationConfig
    assert {name for name in theirs().to_dict() if name[0] != "_"} - GENERATION_SETTINGS == {
        "transformers_version"
    }
    model = with_settings(small("gpt2"), **theirs._get_default_generation_params())
    assert np.array_equal(model.generate(IDS, 9), small("gpt2").generate(IDS, 9))
    assert np.array_equal(model.generate(IDS, 9, seed=0), small("gpt2").generate(IDS, 9, seed=0))


@pytest.mark.parametrize(
    ("settings", "options", "kept"),
    [
        ({"top_k": 2}, {}, [1, 3]),
        ({"top_k": 2}, {"top_k": 3}, [0, 1, 3]),
        ({"top_p": 0.7}, {}, [1, 3]),  # 8/15 is too little, and 12/15 is enough.
        ({"top_p": 0.7, "temperature": 0.5}, {}, [1]),  # 64/85 is enough.
        ({"top_p": 0.7, "temperature": 0.5}, {"temperature": 1}, [1, 3]),
        ({"top_p": 0}, {}, [1]),
        ({"min_p": 0.2}, {}, [0, 1, 3]),
    ],
)
def test_sampling_follows_the_file_where_the_caller_says_nothing(settings, options, kept):
    options = {"temperature": None, "top_k": None, "seed": 0} | options
    sample = Sampler(None, settings=GenerationConfig(**settings), **options)
    assert np.unique(sample(np.tile(np.log([2, 8, 1, 4]), (1000, 1)))).tolist() == kept


def test_the_file_cannot_ask_for_sampling():
    settings = {"do_sample": True, "temperature": 9.0, "top_k": 5, "top_p": 0.9, "typical_p": 0.5}
    model = with_settings(small("gpt2"), **settings)
    assert np.array_equal(model.generate(IDS, 9), small("gpt2").generate(IDS, 9))
    with pytest.raises(ValueError, match=r"typical_p is 0\.5; expected 1"):
        model.stream(IDS, 9, seed=0)


def test_the_callers_length_comes_before_the_files():
    model = with_settings(reciting([1, 2, 3, 4, 5]), max_length=2)
    assert model.generate([[1]]).tolist() == [[1, 2]]
    assert model.generate([[1, 2]], 2).tolist() == [[1, 2, 3, 4]]
    with pytest.raises(ValueError, match="max_length is 2 in the checkpoint; expected more than"):
        model.generate([[1, 2]])


@pytest.mark.parametrize("file", [GENERATION, "config.json"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4}, "num_beams is 4; expected 1"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id is 0; expected None"),
        ({"stop_strings": ["."]}, "stop_strings is"),
        ({"cache_implementation": "quantized"}, "cache_implementation is 'quantized'"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0; expected a finite number above 0"),
        ({"suppress_tokens": ["a"]}, "suppress_tokens is 'a'; expected an integer"),
        ({"bad_words_ids": [1]}, "expected a list of lists of ids"),
        ({"min_new_tokens": -1}, "min_new_tokens is -1"),
    ],
)
def test_what_cannot_be_followed_stops_the_text_but_not_the_model(
    settings, message, file, tmp_path
):
    small("gpt2").save_pretrained(tmp_path)
    if file == GENERATION:
        write_json(tmp_path / file, settings)
    else:
        edit_config(tmp_path, **settings)
    model = load_pretrained(tmp_path)
    assert np.array_equal(model(IDS), small("gpt2")(IDS))
    with pytest.raises((TypeError, ValueError), match=message):
        model.stream(IDS, 1)


def test_an_unknown_setting_is_refused():
    with pytest.raises(ValueError, match=r"generation_config\.json: .* 'presence_penalty'"):
        with_settings(small("gpt2"), presence_penalty=1.5).stream(IDS, 1)


def test_settings_that_leave_no_token():
    with pytest.raises(FloatingPointError, match="no token may come next"):
        with_settings(small("gpt2"), suppress_tokens=list(range(37))).generate(IDS, 1)


@pytest.mark.parametrize("padded", [[0, 0, 4], [4, 5, 0]])
def test_a_padded_batch_is_refused(padded):
    with pytest.raises(ValueError, match=r"ids\[1\] is padded with the pad_token_id, 0"):
        small("llama", pad_token_id=0).stream([[1, 2, 3], padded], 1)


@pytest.mark.parametrize(
    ("pad", "ids"),
    [
        (0, [[0, 0, 0, 3, 5], [0, 4, 6, 7, 9]]),
        (0, [[3, 5, 0, 0]]),
        (1, [[1, 1, 1, 3, 5], [8, 4, 6, 7, 9]]),  # This token also begins texts.
    ],
)
def test_a_run_of_padding_is_refused_in_any_batch(pad, ids):
    with pytest.raises(ValueError, match=r"ids\[0\] is padded"):
        small("llama", pad_token_id=pad, bos_token_id=1).stream(ids, 1)


@pytest.mark.parametrize(
    ("pad", "ids"), [(0, [[0, 1, 2]]), (0, [[3, 0, 0, 5]]), (1, [[1, 3], [4, 5]])]
)
def test_the_padding_token_may_be_part_of_a_text(pad, ids):
    expected = small("llama").generate(ids, 1)
    assert np.array_equal(
        small("llama", pad_token_id=pad, bos_token_id=1).generate(ids, 1), expected
    )


def test_a_setting_for_sampling_cannot_stop_greedy_decoding():
    model = with_settings(reciting([1, 2, 3]), top_k=-1)
    assert model.generate([[1]], 2).tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match="top_k is -1"):
        model.generate([[1]], 2, seed=0)
