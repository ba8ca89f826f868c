"""The built-in tokenizers and Hugging Face's, behind one interface."""

import copy
import os
from typing import Any

from tokenfeed._base import ConfigError, extras
from tokenfeed._base.errors import raise_if_out_of_memory
from tokenfeed._storage.storage import LOCAL, Storage
from tokenfeed._tools.tokenizers.built_in import Bytes, Esm2
from tokenfeed._tools.tokenizers.coverage import Coverage
from tokenfeed._tools.tokenizers.hugging_face import HuggingFace
from tokenfeed._tools.tokenizers.interface import Lengths, Span, Tokenizer, any_of

__all__ = ["Coverage", "Lengths", "Span", "Tokenizer", "any_of", "load"]


def load(given: Any, storage: Storage = LOCAL, *, chat_template: str | None = None) -> Tokenizer:
    """`given` is a name, a folder or a transformers tokenizer, which is left as it is."""
    is_name = isinstance(given, str | os.PathLike)
    name = str(given if is_name else getattr(given, "name_or_path", "") or type(given).__name__)
    if is_name and name in ("bytes", "esm2"):
        if chat_template is not None:
            raise ConfigError(f"--chat-template needs a Hugging Face tokenizer, not {name!r}.")
        return Bytes() if name == "bytes" else Esm2()
    transformers = extras.require("transformers", f"the tokenizer {name!r}")
    if os.path.exists(path := os.path.expanduser(name)):
        name = os.path.abspath(path)
    try:
        if is_name:
            loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        else:
            loaded = copy.deepcopy(given)
        if len(loaded) <= len(set(loaded.all_special_ids)):
            raise ValueError("it has no vocabulary files")
        if chat_template is not None:
            loaded.chat_template = chat_template
        return HuggingFace(name, loaded)
    except Exception as error:  # The libraries raise many kinds, even plain Exception.
        raise_if_out_of_memory(error)
        cause = " ".join(str(error).split())[:400]
        raise ConfigError(
            f"the tokenizer {name!r} can't be loaded ({cause}). Name a Hugging Face model, a "
            "folder from save_pretrained, bytes or esm2."
        ) from None
