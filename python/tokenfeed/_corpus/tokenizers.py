"""Keeps shards apart whose ids mean different things."""

import itertools
from collections.abc import Iterable
from typing import Any

from tokenfeed._formats import vocabulary
from tokenfeed._formats.format import ShardFiles


def tokenizers_of(shards: Iterable[ShardFiles]) -> list[tuple[ShardFiles, dict[str, Any]]]:
    """For each dataset that `prepare` made, one of its shards and its manifest's `tokenizer`."""
    firsts = {id(files.manifest): files for files in shards}.values()
    return [(f, f.manifest.tokenizer) for f in firsts if f.manifest and f.manifest.tokenizer]


def conflict_among(shards: Iterable[ShardFiles], owner: str) -> str | None:
    """The text of an error, if there is a conflict. `owner` is the class that can allow it."""
    kinds: dict[str, tuple[ShardFiles, dict[str, Any]]] = {}
    for files, tokenizer in tokenizers_of(shards):
        if tokenizer["fingerprint"] not in kinds or "checksums" in tokenizer:
            kinds[tokenizer["fingerprint"]] = files, tokenizer
    for (one, ours), (other, theirs) in itertools.combinations(kinds.values(), 2):
        if not vocabulary.agree(ours, theirs):
            return (
                f"{one.path} and {other.path} were made with different tokenizers ({ours['name']}, "
                f"{theirs['name']}), so an id may mean different things in them. Prepare both with "
                f"one; or if their ids do agree, pass check_tokenizers=False to {owner}."
            )
    return None
