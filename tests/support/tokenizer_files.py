"""Small tokenizer.json files of the usual designs, made without any library."""

import collections
import json
import math
import re

import numpy as np
import tiktoken
import tokenizers

from support.shards import ROOT

PROSE = (ROOT / "LICENSE").read_text()
HAN = "的一是不了人我在有他这中大来上国。"
END, START = "<|endoftext|>", "<|start|>"
IS_VERSION_1 = not tokenizers.__version__.startswith("0.")

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = _VISIBLE + [byte for byte in range(256) if byte not in _VISIBLE]
_LETTERS = dict(zip(_BYTES, map(chr, [*_VISIBLE, *range(256, 324)]), strict=True))
_COMMON = collections.Counter(re.findall(r" ?\w+", PROSE)).most_common(150)
_WORDS = ["aaaa", "    ", "\n\n", "000", "12", "ACG", "GT", "--", HAN[:2], HAN[3:6], *dict(_COMMON)]
_CHARACTERS = sorted({*map(chr, range(33, 127)), *HAN})
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


def _bpe(alphabet, words, **more):
    """Each word is merged from left to right."""
    merges = dict.fromkeys((word[:i], word[i]) for word in words for i in range(1, len(word)))
    tokens = dict.fromkeys([*alphabet, *map("".join, merges)])
    vocabulary = {token: id for id, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocabulary, "merges": list(map(list, merges)), **more}


def _rules(model, specials, around=None, **parts):
    known = [each if isinstance(each, str) else each[0] for each in model["vocab"]]
    ids = {token: id for id, token in enumerate(dict.fromkeys([*known, *specials]))}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": ids[text], "content": text, "special": True, **flags} for text in specials]
    if around:
        single = [
            {"Sequence" if t == "A" else "SpecialToken": {"id": t, "type_id": 0}} for t in around
        ]
        listed = {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in around if t != "A"}
        pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
        template = {"single": single, "pair": pair, "special_tokens": listed}
        parts["post_processor"] = {"type": "TemplateProcessing", **template}
    return {"version": "1.0", "added_tokens": added, "model": model, **parts}


def _byte_level(pre_tokenizer, lacks=b"", more=()):
    words = ["".join(_LETTERS[byte] for byte in word.encode()) for word in _WORDS]
    model = _bpe([*more, *(_LETTERS[byte] for byte in _BYTES if byte not in lacks)], words)
    return _rules(model, [*more, END, START], pre_tokenizer=pre_tokenizer, decoder=_BYTE_LEVEL)


def _llama():
    marks = ["<unk>", "<s>", "</s>"]
    alphabet = [*marks, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *_CHARACTERS]
    words = [word.replace(" ", "▁") for word in _WORDS]
    model = _bpe(alphabet, words, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    return _rules(model, marks, ["<s>", "A"], normalizer={"type": "Sequence", "normalizers": steps})


def _t5():
    marks = ["<pad>", "</s>", "<unk>"]
    pieces = dict.fromkeys(["▁", *_CHARACTERS, *(word.replace(" ", "▁") for word in _WORDS)])
    scored = [[text, float(np.float32(-math.log(9 + i)))] for i, text in enumerate(pieces)]
    model = {"type": "Unigram", "unk_id": 2, "vocab": [[text, 0.0] for text in marks] + scored}
    parts = dict(normalizer={"type": "NFKC"}, pre_tokenizer=_METASPACE, decoder=_METASPACE)
    return _rules(model, marks, ["A", "</s>"], **parts)


def _bert():
    marks = ["[UNK]", "[CLS]", "[SEP]"]
    pieces = [*_CHARACTERS, *filter(None, map(str.strip, _WORDS))]
    tokens = dict.fromkeys([*marks, *pieces, *(f"##{piece}" for piece in pieces)])
    model = {"type": "WordPiece", "vocab": {token: id for id, token in enumerate(tokens)}}
    model |= dict(unk_token="[UNK]", continuing_subword_prefix="##", max_input_chars_per_word=100)
    flags = dict.fromkeys(
        ("clean_text", "handle_chinese_chars", "lowercase", "strip_accents"), True
    )
    return _rules(
        model,
        marks,
        normalizer={"type": "BertNormalizer", **flags},
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    )


_DIGITS = {"type": "Digits", "individual_digits": True}
RULES = {
    "gpt2": _byte_level(_BYTE_LEVEL),
    "prefix space": _byte_level(_BYTE_LEVEL | {"add_prefix_space": True}, more=["<a ▁ b>"]),
    "smollm2": _byte_level({"type": "Sequence", "pretokenizers": [_DIGITS, _BYTE_LEVEL]}, b"\4"),
    "llama": _llama(),
    "t5": _t5(),
    "bert": _bert(),
}


def saved(folder, kind, **changes):
    (path := folder / "tokenizer.json").write_text(json.dumps(RULES[kind] | changes))
    return path


def library_ids(kind, texts, **options):
    """What the installed library gives, with the tokens that it puts around each text."""
    native = tokenizers.Tokenizer.from_str(json.dumps(RULES[kind]))
    return [(native.compile() if IS_VERSION_1 else native).encode(t, **options).ids for t in texts]


def encoding(specials=(END, START)):
    """The vocabulary of "gpt2", for tiktoken."""
    vocabulary, byte_of = RULES["gpt2"]["model"]["vocab"], {c: b for b, c in _LETTERS.items()}
    return tiktoken.Encoding(
        "tiny",
        pat_str=r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
        mergeable_ranks={bytes(map(byte_of.get, text)): id for text, id in vocabulary.items()},
        special_tokens={text: len(vocabulary) + i for i, text in enumerate(specials)},
    )
