"""Makes sure that the tokenizer which a trainer saves is the one that prepared its data."""

from collections.abc import Mapping
from typing import Any

from tokenfeed._base import ConfigError
from tokenfeed._corpus import Blend, Corpus
from tokenfeed._corpus.blend import checked_corpora
from tokenfeed._corpus.tokenizers import tokenizers_of
from tokenfeed._formats import vocabulary
from tokenfeed._tools.tokenizers.built_in import Esm2


def check_tokenizer(processing_class: Any, data: Corpus | Blend) -> None:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    made = tokenizers_of(files for corpus in checked_corpora(data) for files in corpus._files)
    if not made or not hasattr(tokenizer, "get_vocab"):
        return
    ids = tokenizer.get_vocab()
    holders = processing_class, tokenizer  # A processor has a chat template of its own.
    templates = {vocabulary.template_fingerprint(getattr(h, "chat_template", "")) for h in holders}
    kinds = {
        (repr(record), f.manifest and f.manifest.vocab_size): (f, record) for f, record in made
    }
    for (_, size), (files, record) in kinds.items():
        if not _agrees(ids, record, size or 0):
            fault = "some ids mean other tokens in the trainer's, or nothing"
        elif "chat_template" in record and record["chat_template"] not in templates:
            fault = "the trainer's has another chat template than the one that rendered the chats"
        else:
            continue
        raise ConfigError(
            f"{files.path}: it was prepared with the tokenizer {record['name']!r}, but {fault}. "
            "Give the trainer that tokenizer and template, or prepare the data with the trainer's. "
            "If they do agree, pass check_tokenizers=False to Corpus."
        )


def _agrees(ids: Mapping[str, int], record: Mapping[str, Any], size: int) -> bool:
    """Whether `ids` has each of the record's `size` tokens, but perhaps for an added pad token."""
    if record["fingerprint"] == "esm2":
        record = Esm2().describe()
    shared = {token: id for token, id in ids.items() if id < size}
    own = {"fingerprint": vocabulary.fingerprint(sorted(shared.items()))}
    own |= vocabulary.checksums_of(shared, ()) if shared else {}
    missing = set(range(max(ids.values()) + 1, size))
    pad_id = record.get("special_ids", {}).get("pad")
    return missing <= {pad_id} and vocabulary.agree(own, record)
