"""Reading and writing folders in transformers' format."""

import json
import pickle
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from refnet import load_pretrained
from refnet.core import weights
from refnet.models import checkpoint
from tests.helpers import python
from tests.models.small import (
    FAMILIES,
    IDS,
    contents,
    edit_config,
    edit_tensors,
    shard,
    small,
    write_index,
)

GAIN = "transformer.ln_f.weight"


@pytest.fixture
def folder(tmp_path):
    small("gpt2").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def assert_same(model, expected):
    assert (type(model), model.config) == (type(expected), expected.config)
    assert list(model.params) == list(expected.params)
    for name, param in expected.params.items():
        np.testing.assert_array_equal(model.params[name], param, strict=True)


def refusal(folder, kind=ValueError, **options):
    with pytest.raises(kind) as raised:
        load_pretrained(folder, **options)
    assert str(raised.value).isprintable()  # one line
    return str(raised.value)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_round_trip_keeps_every_bit(family, is_tied, dtype, tmp_path):
    model = small(family, tie_word_embeddings=is_tied, eos_token_id=[1, 2]).astype(dtype)
    model.save_pretrained(tmp_path)
    assert ("lm_head.weight" in model.params) != is_tied
    assert_same(load_pretrained(str(tmp_path), dtype), model)
    assert_same(load_pretrained(tmp_path), model.astype("float32"))
    assert np.array_equal(load_pretrained(tmp_path, dtype)(IDS), model(IDS))


def test_a_model_on_cuda_is_saved(tmp_path):
    small("llama").on("cuda").save_pretrained(tmp_path)
    assert_same(load_pretrained(tmp_path), small("llama"))


def test_shards_load_and_a_later_save_replaces_them(folder):
    shard(folder)
    model = load_pretrained(folder)
    assert_same(model, small("gpt2"))
    model.save_pretrained(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    assert_same(load_pretrained(folder), model)


def test_the_tokenizers_files_go_with_the_weights(folder, tmp_path):
    (folder / "tokenizer.json").write_text("as it was")
    load_pretrained(folder).astype("float16").save_pretrained(tmp_path / "new" / "copy")
    assert (tmp_path / "new" / "copy" / "tokenizer.json").read_text() == "as it was"


def test_older_gpt2_files_have_no_prefix_and_hold_masks_and_the_head(folder):
    def as_older(tensors):
        short = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
        masks = {"h.0.attn.bias": np.tri(16, dtype=bool), "h.1.attn.masked_bias": np.array(-1e4)}
        return short | masks | {"lm_head.weight": short["wte.weight"].copy()}

    edit_tensors(folder, as_older)
    edit_config(folder, n_ctx=16, summary_type="cls_index", _name_or_path="x", do_sample=True)
    assert_same(load_pretrained(folder), small("gpt2"))


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 50, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 50, "rope_type": "default"}},
        {"rope_theta": 50, "rope_scaling": {"rope_type": "default"}},
    ],
)
def test_rope_theta_in_either_place(settings, tmp_path):
    small("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, **settings)
    assert np.array_equal(load_pretrained(tmp_path)(IDS), small("llama", rope_theta=50)(IDS))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_was_saved_on_windows(folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_same(load_pretrained(folder), small("gpt2"))


@pytest.mark.parametrize(("stored", "loaded"), [("bfloat16", "float32"), ("float32", "float16")])
def test_loading_holds_no_weight_twice(stored, loaded, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "CHUNK", 10_000)
    model = small("gpt2", vocab_size=50_000).astype(stored)
    model.save_pretrained(tmp_path)
    size = sum(param.nbytes for param in model.astype(loaded).params.values())
    assert size < peak_bytes(lambda: load_pretrained(tmp_path, loaded)) < 1.25 * size
    assert_same(load_pretrained(tmp_path, loaded), model.astype(loaded))


def test_a_state_dict_may_repeat_a_tied_head():
    source, model = small("gpt2"), small("gpt2")
    state = dict(source.params) | {"lm_head.weight": source.params["transformer.wte.weight"]}
    model.params["transformer.wte.weight"] = np.zeros((37, 16))
    with pytest.raises(ValueError, match=r"'lm_head\.weight' are tied, but were given different"):
        model.load_params(state | {"lm_head.weight": np.ones((37, 16))})
    model.load_params(state)
    assert_same(model, source)


def test_a_save_that_fails_leaves_the_old_model(folder, monkeypatch):
    def fill_the_disk(tensors, metadata):
        yield b"half"
        raise OSError("No space left on device")

    shard(folder)
    (folder / "generation_config.json").write_text("{}")
    before = contents(folder)
    monkeypatch.setattr(checkpoint, "safetensors_pieces", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        small("llama").save_pretrained(folder)
    assert contents(folder) == before


def test_a_save_deletes_the_files_of_an_older_model_and_no_others(folder):
    write_index(folder, {"a": "part.safetensors"})
    older = "generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json "
    older += "added_tokens.json vocab.json merges.txt tokenizer.model chat_template.jinja "
    older += "preprocessor_config.json part.safetensors model-00001-of-00003.safetensors"
    unrelated = {"README.md", "notes.json", "optimizer.safetensors"}
    for name in (*older.split(), *unrelated):
        (folder / name).write_text("{}")
    small("llama").save_pretrained(folder)
    assert contents(folder).keys() == {"config.json", "model.safetensors", *unrelated}


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "processor_config.json"])
def test_what_was_saved_beside_a_model_stays_until_the_vocabulary_changes(name, tmp_path):
    (tmp_path / name).write_text("mine")
    for dtype in ("float32", "float32", "float16"):
        (tmp_path / "generation_config.json").write_text("{}")
        small("gpt2").astype(dtype).save_pretrained(tmp_path)
        assert contents(tmp_path).keys() == {"config.json", "model.safetensors", name}
    small("gpt2", vocab_size=50).save_pretrained(tmp_path)
    assert not (tmp_path / name).exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
@pytest.mark.parametrize("is_sharded", [False, True])
def test_private_weights_stay_private(folder, is_sharded):
    if is_sharded:
        shard(folder)
    for path in folder.glob("*.safetensors"):
        path.chmod(0o600)
    small("llama").save_pretrained(folder)
    assert (folder / "model.safetensors").stat().st_mode & 0o777 == 0o600


def test_saving_copies_no_weights(tmp_path):
    model = small("gpt2", vocab_size=50_000)
    size = sum(param.nbytes for param in model.params.values())
    assert peak_bytes(lambda: model.save_pretrained(tmp_path)) < 0.1 * size


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_with_little_memory_a_save_works_and_a_load_raises_memory_error(tmp_path):
    script = """if True:
        import resource, sys
        from refnet import GPT2, load_pretrained
        model = GPT2(vocab_size=2**18, n_embd=64, n_layer=1, n_head=1)  # 64 MiB
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**22, resource.RLIM_INFINITY))
        model.save_pretrained(sys.argv[1])
        try:
            load_pretrained(sys.argv[1])
        except MemoryError:
            print("MemoryError")
    """
    done = python("-c", script, tmp_path)
    assert done.stdout == "MemoryError\n", done.stderr
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its last temporary folders


# Bad input


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {"model_type": "bert"}, "model_type is 'bert'; expected one of 'gpt2', 'llama'"),
        ("gpt2", {"model_type": None}, "model_type is None"),
        ("gpt2", {"architectures": ["GPT2DoubleHeadsModel"]}, "is 'GPT2DoubleHeadsModel'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is True; expected False"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads is {'0': [1]}"),
        ("gpt2", {"activation_function": "mish"}, "activation_function is 'mish'"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "the setting 'quantization_config'"),
        ("gpt2", {"auto_map": {"AutoModel": "own.Model"}}, "the setting 'auto_map'"),
        ("gpt2", {"n_embd": "16"}, "n_embd is '16'; expected an integer"),
        ("gpt2", {"n_embd": 8}, "'transformer.wte.weight' has shape (37, 16) in model.safetensors"),
        ("gpt2", {"n_layer": 3}, "the weights lack ['transformer.h.2.ln_1.weight', "),
        ("gpt2", {"n_layer": 1}, "the weights have ['transformer.h.1."),
        ("gpt2", {"tie_word_embeddings": False}, "the weights lack ['lm_head.weight']"),
        ("llama", {"tie_word_embeddings": True}, "different values, once as 'lm_head.weight'"),
        ("llama", {"vocab_size": 32000}, "expected (32000, 16), by vocab_size in config.json"),
        ("llama", {"sliding_window": 4}, "does not implement the setting 'sliding_window'"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is True; expected False"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_scaling": {"factor": 8, "rope_type": "llama3"}}, "'rope_type': 'llama3'"),
        ("llama", {"rope_parameters": {"factor": 2}}, "rope_parameters has 'factor': 2"),
        ("llama", {"rope_parameters": "yarn"}, "rope_parameters is 'yarn'; expected a dict"),
    ],
)
def test_a_config_that_cannot_be_followed(family, settings, message, tmp_path):
    small(family).save_pretrained(tmp_path)
    edit_config(tmp_path, **settings)
    assert message in refusal(tmp_path, (TypeError, ValueError))


@pytest.mark.parametrize("size", [2**20, 2**70])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_huge_size_is_refused_before_anything_is_allocated(family, size, tmp_path):
    for name in FAMILIES[family][1].keys() - {"max_position_embeddings"}:  # No tensor has that.
        small(family).save_pretrained(tmp_path)
        edit_config(tmp_path, **{name: size})
        assert name in refusal(tmp_path)
        assert peak_bytes(lambda: refusal(tmp_path)) < 2**20


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({GAIN: None}, f"GPT2: the weights lack ['{GAIN}'], which config.json calls for"),
        ({GAIN: np.ones(15)}, f"'{GAIN}' has shape (15,) in model.safetensors; expected (16,)"),
        ({GAIN: np.ones(16, np.int8)}, f"the dtype of '{GAIN}' is 'I8'; expected one of"),
        ({"score\x1b[2J": np.ones(2)}, r"the weights have ['score\x1b[2J']"),
        ({"ln_f.weight": np.ones(16)}, f"'{GAIN}' is stored twice with different values"),
    ],
)
def test_a_wrong_tensor(folder, tensors, message):
    edit_tensors(folder, lambda stored: stored | tensors)
    assert message in refusal(folder)


@pytest.mark.parametrize("embedding", [None, np.ones((999, 16)), np.ones((0, 16))])
def test_a_fault_in_the_longest_tensor_is_not_blamed_on_the_config_alone(embedding, tmp_path):
    small("gpt2", vocab_size=1000).save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda stored: stored | {"transformer.wte.weight": embedding})
    assert "'transformer.wte.weight'" in refusal(tmp_path)


def test_a_weight_that_the_dtype_cannot_hold(folder):
    edit_tensors(folder, lambda stored: stored | {GAIN: np.full(16, 1e6, np.float32)})
    assert GAIN in refusal(folder, dtype="float16")
    assert "dtype is 'int8'; expected float16" in refusal(folder, TypeError, dtype="int8")


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_file_that_is_cut_off(folder, length):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    assert "model.safetensors' is not a whole safetensors file" in refusal(folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"n_embd": 1', "is not valid JSON"), ("", "is not valid JSON"), ("[]", "holds a list")],
)
def test_a_broken_config(folder, text, message):
    (folder / "config.json").write_text(text)
    assert f"config.json {message}" in refusal(folder)


def test_an_adapter_is_neither_ignored_nor_left_to_change_another_model(folder):
    (folder / "adapter_config.json").write_text("{}")
    assert "does not implement adapters" in refusal(folder)
    with pytest.raises(FileExistsError, match="Choose another folder"):
        small("llama").save_pretrained(folder)


def test_a_missing_file(folder):
    assert "the folder that holds config.json" in refusal(folder / "config.json", OSError)
    assert "name is ''" in refusal("", OSError)
    second = max(shard(folder).values())
    (folder / second).unlink()
    assert refusal(folder, FileNotFoundError).endswith(f"has no {second}")
    (folder / checkpoint.INDEX).unlink()
    assert refusal(folder, FileNotFoundError).endswith(f"its shards have no {checkpoint.INDEX}")
    (folder / "config.json").unlink()
    assert refusal(folder, FileNotFoundError).endswith("has no config.json")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFolder(folder / "unpickled")))
    message = refusal(folder, FileNotFoundError)
    assert "never opens a pytorch_model.bin" in message and "save_pretrained(folder)" in message
    assert not (folder / "unpickled").exists()


@pytest.mark.parametrize("name", ["../{}", "{outside}/{}", "..\\{}", "C:{}", "shard.bin", 7])
def test_an_index_names_no_file_outside_its_folder(folder, name):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder.parent / "model.safetensors")
    if isinstance(name, str):
        name = name.format("model.safetensors", outside=folder.parent)
    write_index(folder, dict.fromkeys(tensors, name))
    assert "a .safetensors file in the same folder, and none outside it" in refusal(folder)


def test_a_broken_index(folder):
    first, second = sorted(set(shard(folder).values()))
    (folder / second).write_bytes((folder / first).read_bytes())
    assert f"is in both {first} and {second}" in refusal(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}}))
    assert "has no weight_map" in refusal(folder)


def test_without_the_extra_a_folder_loads_and_a_hub_name_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    (folder / "tokenizer.json").write_text("{}")
    model = load_pretrained(folder)
    assert_same(model, small("gpt2"))
    with pytest.raises(ImportError, match="needs tokenizers: install refnet with its models extra"):
        _ = model.tokenizer
    message = refusal("distilbert/distilgpt2", ImportError)
    assert "needs huggingface_hub: install refnet with its models extra" in message
    assert "is not a folder" in refusal(folder / "absent", FileNotFoundError)
