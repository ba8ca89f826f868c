"""Globs that never pass over a folder in silence, as the standard ones do."""

import glob
import os

from tokenfeed._errors import ShardError


def matches(pattern: str) -> list[str]:
    require_searchable(pattern)
    return glob.glob(pattern, recursive=True)


def require_searchable(pattern: str) -> None:
    """Raises if a match might lie in a folder that is closed to us, or behind a dead link."""
    parts = pattern.split("/")
    parts += ["*"] * (parts[-1] == "**")
    for count in range(1, len(parts)):
        is_listed = parts[count - 1] == "**" or glob.has_magic(parts[count])
        needed = os.X_OK | (os.R_OK if is_listed else 0)
        for path in glob.iglob("/".join(parts[:count]), recursive=True):
            if os.path.isdir(path):
                if os.access(path, needed) or os.path.basename(path) == "lost+found":
                    continue
                cause = "cannot be searched (Permission denied). Check that you may read it"
            elif os.path.exists(path) or path.endswith(".log"):  # As runs leave behind.
                continue
            else:
                cause = "this link points to nothing. Restore its target or remove it"
            raise ShardError(f"{path}: {cause}, or narrow the pattern {pattern!r}.")
