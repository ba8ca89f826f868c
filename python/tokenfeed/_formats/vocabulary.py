"""What a manifest records of a vocabulary, to tell whether another gives its ids other meanings.

A tokenizer that has gained a pad token still agrees with the one before. So the record has the
checksum of the first n tokens for each n from where the added tokens begin.
"""

import hashlib
import itertools
import json
import zlib
from collections.abc import Collection, Mapping
from typing import Any


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def template_fingerprint(template: Any) -> str:
    """Of a transformers tokenizer's `chat_template`: a text, a dict of named texts, or None."""
    named = template if isinstance(template, dict) else {"default": template or ""}
    return fingerprint(sorted((name, text.strip()) for name, text in named.items()))


def checksums_of(vocabulary: Mapping[str, int], added: Collection[str]) -> dict[str, Any]:
    size = max(vocabulary.values()) + 1
    first = max((id + 1 for token, id in vocabulary.items() if token not in added), default=0)
    tokens = [b"\0"] * size
    for token, id in sorted(vocabulary.items()):
        tokens[id] += token.encode(errors="surrogatepass")
    sums = list(itertools.accumulate(tokens, lambda sum, text: zlib.crc32(text, sum), initial=0))
    return {"size": size, "checksums": "".join(f"{sum:08x}" for sum in sums[first:])}


def is_sound(tokenizer: Mapping[str, Any]) -> bool:
    kinds = {"name": object, "fingerprint": str}
    kinds |= {"size": int, "checksums": str} if "checksums" in tokenizer else {}
    return all(key in tokenizer and isinstance(tokenizer[key], kind) for key, kind in kinds.items())


def agree(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two manifests' `tokenizer`s are known to give no id two meanings."""
    if one["fingerprint"] == other["fingerprint"]:
        return True
    if "checksums" not in one or "checksums" not in other:
        return False
    shared = min(one["size"], other["size"])
    [ours, theirs] = (
        each["checksums"][::-1][8 * (each["size"] - shared) :][:8] for each in (one, other)
    )
    return bool(ours) and ours == theirs
