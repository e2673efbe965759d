"""Small language models for the tests, and ways to edit their folders."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

import refnet

GPT2 = {"vocab_size": 37, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
LLAMA = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16}
FAMILIES = {"gpt2": (refnet.GPT2, GPT2), "llama": (refnet.Llama, LLAMA)}
IDS = np.array([[5, 3, 36, 0, 5, 11, 7], [9, 9, 1, 20, 3, 2, 30]])


def small(family, **settings):
    """Every weight is random, so that a bias of 0 or a gain of 1 hides nothing."""
    model_class, sizes = FAMILIES[family]
    model, rng = model_class(**sizes | settings), np.random.default_rng(0)
    model.load_params({name: rng.normal(0, 0.6, p.shape) for name, p in model.params.items()})
    return model


def reciting(tokens, vocab_size=257, **settings):
    """A GPT-2 whose weights make tokens[i] the likeliest at position i, whatever came before."""
    n = len(tokens)
    sizes = {"vocab_size": vocab_size, "n_positions": n, "n_embd": n, "n_layer": 1, "n_head": 1}
    model = refnet.GPT2(**sizes, tie_word_embeddings=False, **settings)
    params = {name: np.zeros_like(param) for name, param in model.params.items()}
    params["transformer.wpe.weight"] = np.eye(n)
    params["transformer.ln_f.weight"] = np.ones(n)
    params["lm_head.weight"][tokens[1:], range(n - 1)] = 1
    model.load_params(params)
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, edit):
    """`edit` takes the dict of tensors and returns another. A tensor of None is left out."""
    tensors = edit(load_file(folder / "model.safetensors"))
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def shard(folder):
    """Deal the tensors into two files, as transformers names them. Returns the weight map."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    write_index(folder, files)
    return files


def write_index(folder, files):
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
