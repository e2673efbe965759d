"""Small tokenizers of the two kinds that published models have. They need the models extra."""

from tests.peers.conftest import peer


def byte_level(merges=()):
    """As GPT-2's. A byte's id is its value, and the id after the merges ends a text."""
    tokenizers = peer("tokenizers")
    pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    # A visible byte is written as itself, and the others take the characters from 256 on.
    alphabet = sorted(pre_tokenizer.alphabet())
    stand_ins = (character for character in alphabet if ord(character) >= 256)
    tokens = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokenizer = tokenizers.Tokenizer(_bpe(tokens, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def byte_fallback(merges=()):
    """As Llama 2's tokenizer.json. A byte's id is its value, and "▁" is 256."""
    tokenizers = peer("tokenizers")
    decoders, normalizers = tokenizers.decoders, tokenizers.normalizers
    special = ["<unk>", "<s>", "</s>"]
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", *special]
    tokenizer = tokenizers.Tokenizer(_bpe(tokens, merges, byte_fallback=True, unk_token="<unk>"))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(special)
    first = [("<s>", tokens.index("<s>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, first)
    return tokenizer


def _bpe(tokens, merges, **options):
    vocabulary = {token: i for i, token in enumerate([*tokens, *map("".join, merges)])}
    return peer("tokenizers").models.BPE(vocabulary, list(merges), **options)
