"""`tokenfeed.convert`, and what it shares with the command of that name."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from tokenfeed._base import ConfigError, check
from tokenfeed._base.signatures import with_signature_of
from tokenfeed._corpus import Corpus
from tokenfeed._storage.paths import Paths, as_path
from tokenfeed._tools.convert import inputs, writing
from tokenfeed._tools.convert.recut import recut_at
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS


@dataclass
class Conversion:
    """These lines are the signature of `tokenfeed.convert`."""

    source: Corpus | Paths
    out: str | os.PathLike[str]
    _: KW_ONLY
    format: str = "megatron"
    shard_tokens: int = DEFAULT_SHARD_TOKENS
    input_format: str | None = None
    dtype: Any = None
    eos_id: int | None = None
    bos_id: int | None = None
    vocab_size: int | None = None
    label_masks: Paths | None = None
    tokens_key: str | None = None
    recut: bool = False
    quiet: bool = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)  # Not a flag.

    def run(self, *, is_command: bool) -> None:
        """Only the command's summary goes to standard output."""
        from tokenfeed import _display as display  # Here, so that loading batches needs no rich.

        ids = self.eos_id, self.bos_id
        template = writing.checked_template(self.format, self.shard_tokens, *ids, self.vocab_size)
        out, is_shown = as_path("--out", self.out), not check.flag("quiet", self.quiet)
        found = self._input()
        if check.flag("recut", self.recut):
            found = replace(found, read=recut_at(found.read, *ids), has_documents=True)
        with display.progress("Converting", found.num_tokens, is_shown=is_shown) as advance:
            manifest = writing.write(found, out, template, self.shard_tokens, advance)
        if is_shown:
            facts = display.dataset_facts(out, manifest) | display.facts_of_strays(found.strays)
            display.print_facts(facts, stderr=not is_command)

    def _input(self) -> inputs.Input:
        if isinstance(self.source, Corpus):
            for name in ("input_format", "dtype", "label_masks", "tokens_key", "storage_options"):
                if getattr(self, name) is not None:
                    raise ConfigError(
                        f"{name} says how to read paths, but source is open already. Leave it out."
                    )
            return inputs.from_corpus(self.source)
        options = dict(format=self.input_format, dtype=self.dtype, label_masks=self.label_masks)
        options |= dict(
            eos_id=self.eos_id, bos_id=self.bos_id, storage_options=self.storage_options
        )
        return inputs.from_paths(self.source, self.tokens_key, **options)


@with_signature_of(Conversion)
def convert(source: Any, out: Any, **keywords: Any) -> Corpus:
    """Writes tokens to a new dataset, with their weights, pairs, ids and columns, and opens it.

    The keywords are the flags of `tokenfeed convert`; `input_format` is --from. Progress and the
    summary go to standard error, unless `quiet`.

    Args:
        source: A `Corpus`, such as a selection; or a file, folder, glob or URL, or a list of them.
        out: The new dataset's folder.
        storage_options: For URLs, as in `Corpus`.
    """
    Conversion(source, out, **keywords).run(is_command=False)
    return Corpus(out)
