"""GPT-NeoX's labels: X_label_document.bin has X_document.bin's ids, or -100 for no loss."""

import os

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._formats.format import Bytes
from tokenfeed._storage.paths import is_url
from tokenfeed._storage.storage import Storage, parsing

_TOKENS, _LABELS = "_document.bin", "_label_document.bin"
# Where a Megatron index names its dtype, and the codes of those that can hold -100.
_CODE_AT = 17
_SIGNED = {b"\2": "int8", b"\3": "int16", b"\4": "int32", b"\5": "int64"}


def labels_of(storage: Storage, path: str) -> str | None:
    """The file of labels that lies beside a shard, if there is one."""
    if not path.endswith(_TOKENS):
        return None
    labels = path.removesuffix(_TOKENS) + _LABELS
    return labels if storage.is_file(labels) and is_labels(storage, labels) else None


def is_labels(storage: Storage, path: str) -> bool:
    return path.endswith(_LABELS) and _dtype_of(storage, path) is not None


def mask_from(storage: Storage, path: str) -> Bytes:
    with storage.open(path) as file, parsing(path):
        dtype = str(_dtype_of(storage, path))
        labels = np.frombuffer(file.read(), dtype) if is_url(path) else np.memmap(file, dtype, "r")
        return Bytes(path, array=labels != -100)


def _dtype_of(storage: Storage, path: str) -> str | None:
    index = path.removesuffix(".bin") + ".idx"
    head = storage.read(index, _CODE_AT + 1) if storage.is_file(index) else b""
    return _SIGNED.get(head[_CODE_AT:])


def refuse_as_tokens(storage: Storage, paths: list[str]) -> None:
    """Raises if `paths` has both a shard and its labels."""
    listed = set(paths)
    for path in paths:
        if (labels := labels_of(storage, path)) in listed:
            raise ShardError(
                f"{labels}: this holds GPT-NeoX's labels for {os.path.basename(path)}, and not "
                "tokens. Leave it out of the paths, and pass it as label_masks."
            )
