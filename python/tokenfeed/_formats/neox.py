"""GPT-NeoX's labels: X_label_document.bin has X_document.bin's ids, or -100 for no loss."""

import os

import numpy as np

from tokenfeed._base import ShardError
from tokenfeed._formats.format import Bytes
from tokenfeed._storage import disk
from tokenfeed._storage.paths import is_file, is_url

_TOKENS, _LABELS = "_document.bin", "_label_document.bin"
# Where a Megatron index names its dtype, and the codes of those that can hold -100.
_CODE_AT = 17
_SIGNED = {b"\2": "int8", b"\3": "int16", b"\4": "int32", b"\5": "int64"}


def labels_of(path: str) -> str | None:
    """The file of labels that lies beside a shard, if there is one."""
    labels = path.removesuffix(_TOKENS) + _LABELS
    return labels if path.endswith(_TOKENS) and is_file(labels) and is_labels(labels) else None


def is_labels(path: str) -> bool:
    return path.endswith(_LABELS) and _dtype_of(path) is not None


def mask_from(path: str) -> Bytes:
    with disk.reading(path) as file, disk.parsing(path):
        dtype = str(_dtype_of(path))
        labels = np.frombuffer(file.read(), dtype) if is_url(path) else np.memmap(file, dtype, "r")
        return Bytes(path, array=labels != -100)


def _dtype_of(path: str) -> str | None:
    index = path.removesuffix(".bin") + ".idx"
    return _SIGNED.get(disk.head_of(index, _CODE_AT + 1)[_CODE_AT:]) if is_file(index) else None


def refuse_as_tokens(paths: list[str]) -> None:
    """Raises if `paths` has both a shard and its labels."""
    listed = set(paths)
    for path in paths:
        if (labels := labels_of(path)) in listed:
            raise ShardError(
                f"{labels}: this holds GPT-NeoX's labels for {os.path.basename(path)}, and not "
                "tokens. Leave it out of the paths, and pass it as label_masks."
            )
