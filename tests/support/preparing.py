"""Tiny tokenizers, TRL's chat templates, and a dataset as text with « » around its loss."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import tokenizers
import transformers

from support.helpers import documents, weights
from tokenfeed._tools.prepare import bundles, inputs, pieces

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
_MARK = re.compile(
    r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>\uff5c]+\uff5c>|\[/?[A-Z_]+\]"
    r"|</?(?:s|think|tool_call|function_calls|assistant|user|end_of_\w+|start_of_\w+)>"
)


def use_small_bundles(monkeypatch, size):
    """Has a worker get about so many bytes of text at a time."""
    monkeypatch.setattr(bundles, "_MOST_BYTES", size)
    for module in (inputs, pieces):
        monkeypatch.setattr(module, "PIECE_BYTES", size)


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


@functools.cache
def byte_tokenizer(source=None, adds_bos=False):
    """A token for each byte, and for each mark of the chat template `source`."""
    pieces = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {byte: id for id, byte in enumerate(sorted(pieces.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = pieces(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(_MARK.findall(source or "")))])
    if adds_bos:
        processor = tokenizers.processors.TemplateProcessing
        backend.post_processor = processor(single="<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def stock(name):
    return byte_tokenizer(template(name))


def chat_ids(tokenizer, messages, tools=None):
    return tokenizer.apply_chat_template(messages, tools, return_dict=False)


def with_loss_marked(ids, flags, tokenizer):
    runs = itertools.groupby(zip(ids, flags, strict=True), lambda token: bool(token[1]))
    texts = ((has_loss, tokenizer.decode([id for id, _ in run])) for has_loss, run in runs)
    return "".join(f"«{text}»" if has_loss else text for has_loss, text in texts)


def shown(corpus, tokenizer):
    """Each document's text. Its first token is never a target, and so never marked."""
    return [
        with_loss_marked(ids, [0, *flags], tokenizer)
        for ids, flags in zip(documents(corpus), weights(corpus), strict=True)
    ]


def texts(corpus):
    """For the tokenizer "bytes", with $ for EOS."""
    return [bytes(ids).replace(b"\xff", b"$").decode() for ids in documents(corpus)]


def trained(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments, id="abcdefghi"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
