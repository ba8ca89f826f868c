"""Makes a Tokenizer of whatever the user gave as one."""

import contextlib
import copy
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

from tokenfeed._base import ConfigError, ShardError, extras
from tokenfeed._base.errors import raise_if_out_of_memory
from tokenfeed._fetcher import urls
from tokenfeed._storage.storage import LOCAL, Storage
from tokenfeed._tools.tokenizers import engine, hugging_face
from tokenfeed._tools.tokenizers.built_in import Bytes, Esm2
from tokenfeed._tools.tokenizers.interface import Tokenizer
from tokenfeed._tools.tokenizers.tiktoken import Tiktoken
from tokenfeed._tools.tokenizers.with_engine import TokenizerJson

_MOST_BYTES = 1 << 28  # The largest tokenizer.json in use has about an eighth of that.
_KINDS = (
    "Name a Hugging Face model, a folder from save_pretrained, a tokenizer.json, bytes or esm2."
)


def load(given: Any, storage: Storage = LOCAL, *, chat_template: str | None = None) -> Tokenizer:
    """`given` is a name, a folder, a file, a URL or a library's object, which is left as it is."""
    tokenizer: Tokenizer
    if isinstance(given, str | os.PathLike):
        name = os.fsdecode(given)
        if name.startswith("<"):  # As recorded below, which `inspect` finds in a manifest.
            raise ConfigError(f"{name} was an object in Python. Name its file with --tokenizer.")
        if name in ("bytes", "esm2"):
            tokenizer = Bytes() if name == "bytes" else Esm2()
        elif _names_a_file(name):
            tokenizer = _from_file(storage.location("--tokenizer", given), storage)
        else:
            return _from_transformers(name, None, chat_template)
    elif hasattr(given, "to_str"):
        with _loading(name := "<tokenizers.Tokenizer>"):
            tokenizer = TokenizerJson(name, given.to_str())
    elif hasattr(given, "encode_ordinary"):
        with _loading(name := f"<tiktoken {given.name}>"):
            tokenizer = Tiktoken(name, given)
    elif hasattr(given, "all_special_ids"):
        return _from_transformers(given.name_or_path or type(given).__name__, given, chat_template)
    else:
        raise ConfigError(
            f"the tokenizer can't be loaded, as it is a {type(given).__name__}. {_KINDS} Or pass a "
            "tokenizer of transformers, a tokenizers.Tokenizer or a tiktoken.Encoding."
        )
    if chat_template is not None:
        raise ConfigError(
            f"--chat-template needs a Hugging Face tokenizer, not {tokenizer.name!r}. Name its "
            "model or its folder."
        )
    return tokenizer


def _names_a_file(name: str) -> bool:
    path = os.path.expanduser(name)
    return not os.path.isdir(path) and (
        ":/" in name or name.endswith(".json") or os.path.exists(path)
    )


def _from_file(location: str, storage: Storage) -> Tokenizer:
    name = location if urls.is_url(location) else os.path.abspath(os.path.expanduser(location))
    if name.startswith("hf://") and not urls.split(name)[1]:
        raise ConfigError(f"{name} is a repository. Write --tokenizer {name}/tokenizer.json.")
    try:
        content = storage.read(name, _MOST_BYTES)
    except ShardError as error:
        raise ConfigError(f"the tokenizer can't be loaded: {error}") from None
    advice = _KINDS
    if not engine.is_version_1() and b'"2.0"' in content[:40]:
        advice = "It was saved by tokenizers 1.x, so pip install 'tokenizers>=1'."
    with _loading(name, advice):
        if b'"model"' not in content:
            raise ValueError("it is not a tokenizer.json")
        return TokenizerJson(name, content.decode("utf-8-sig"))


def _from_transformers(name: str, given: Any, chat_template: str | None) -> Tokenizer:
    if is_local := os.path.exists(path := os.path.expanduser(name)):
        name = os.path.abspath(path)
    try:
        transformers = extras.require("transformers", f"the tokenizer {name!r}")
    except ConfigError:
        if not (importlib.util.find_spec("tokenizers") and engine.is_version_1()):
            raise
        folder = name if is_local else f"hf://{'' if '/' in name else 'OWNER/'}{name}"
        raise ConfigError(
            f"the tokenizer {name!r} needs transformers, which can't be imported beside tokenizers "
            f"1.x. For plain text, name the file: --tokenizer {folder}/tokenizer.json. Or go back "
            "to tokenizers 0.2x: in a clone, pip install '.[prepare]'."
        ) from None
    with _loading(name):
        if given is None:
            loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        else:
            loaded = copy.deepcopy(given)
        if len(loaded) <= len(set(loaded.all_special_ids)):
            raise ValueError("it has no vocabulary files")
        if chat_template is not None:
            loaded.chat_template = chat_template
        return hugging_face.wrapped(name, loaded)


@contextlib.contextmanager
def _loading(name: str, advice: str = _KINDS) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # The libraries raise many kinds, even plain Exception.
        raise_if_out_of_memory(error)
        cause = " ".join(str(error).split())[:400]
        raise ConfigError(f"the tokenizer {name!r} can't be loaded ({cause}). {advice}") from None
