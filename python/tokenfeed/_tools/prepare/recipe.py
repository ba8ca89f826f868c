"""What decides the tokens, so that a repeated command knows its own work from any other."""

import hashlib
from collections.abc import Sequence
from typing import Any

from tokenfeed._formats.manifest import Manifest
from tokenfeed._storage.paths import is_url
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.summary import Tally
from tokenfeed._tools.tokenizers import Tokenizer

# The version of the rules by which records become tokens. Raise it when they change for any record.
_RULES = 3
_RULES_KEY = "the version of tokenfeed's rules"
_INPUTS_KEY = "the input files"
_SPECIALS_KEY = "the tokenizer's special tokens"


class Recipe:
    """`hashes` has each thing that decides the output, under the name that an error gives it.

    An option that is not used is not in it, so that adding options keeps old recipes valid.
    `is_plain` says that the records are plain text, and that the tokenizer drops none of ASCII.
    """

    def __init__(
        self, sources: list[Source], tokenizer: Tokenizer, options: Options, *, is_plain: bool
    ) -> None:
        self._sources, self._tokenizer, self._is_plain = sources, tokenizer, is_plain
        template = str(tokenizer.template)
        values: dict[str, Any] = {
            _INPUTS_KEY: [source.identity for source in sources],
            "the tokenizer": (tokenizer.fingerprint, tokenizer.settings),
            "the keys": (options.text_key, options.prompt_key, options.completion_key),
            "--from or --text-unit": (options.input_format, options.text_unit),
            "--format or --shard-tokens": (options.format, options.shard_tokens),
            _RULES_KEY: _RULES,
            _SPECIALS_KEY: (
                sorted((k, str(v)) for k, v in tokenizer.variables.items() if k in template),
                _ends(tokenizer.special_ids),
            ),
        }
        names = ("messages_key", "chosen_key", "rejected_key", "id_key", "chat", "eos_token")
        for name in (*names, "bos_token", "gaps", "limit", "whole_chats", "encoding"):
            if value := getattr(options, name):
                values["--" + name.replace("_", "-")] = value
        if options.token_limit:
            values["--max-tokens"] = options.token_limit
        if options.split_special is not None:
            values["--split-special"] = options.split_special
        if options.keys.kept:
            values["--keep"] = options.keys.kept
        # These two only settle an error that may come late, so the job can go on with them.
        keys = options.keys
        lists = {"--ignore": keys.ignored - {"split"}, "--allow": keys.allowed - {"unknown"}}
        values |= {flag: sorted(given) for flag, given in lists.items() if given}
        self.hashes = _hashes(values)
        # Engines differ on a few odd texts. So one must make all of a dataset, but a finished one
        # serves whichever made it.
        engines = {"--fast": options.fast, "the tokenizer's library": tokenizer.engine}
        self.to_continue = self.hashes | _hashes(engines)

    def changes_since(self, manifest: Manifest) -> list[str]:
        """What is different from when a finished dataset was made."""
        stored = dict((manifest.prepare or {}).get("recipe", {}))
        if not stored:
            return ["`tokenfeed prepare` did not make it"]
        if _RULES_KEY not in stored:  # Releases 0.1 and 0.2 recorded neither of these.
            tally = Tally.of(manifest)
            special_ids = (manifest.tokenizer or {}).get("special_ids", {})
            is_known = "shape" in tally.notes or not self._tokenizer.specials
            # For plain text, their rules give the same tokens as today's.
            if self._is_plain and is_known and tally.is_all_plain:
                stored[_RULES_KEY] = self.hashes[_RULES_KEY]
            if _ends(special_ids) == _ends(self._tokenizer.special_ids):
                stored[_SPECIALS_KEY] = self.hashes[_SPECIALS_KEY]
        return differences(self.hashes, stored)

    def marks_of_inputs(self) -> list[bytes]:
        """A short hash of each one."""
        return [_hash(source.identity).encode() for source in self._sources]

    def advice_on(self, changes: list[str], marks: Sequence[bytes] = ()) -> str:
        """`marks` are the `marks_of_inputs` of the earlier run, if they are known."""
        if _RULES_KEY in changes:
            return " Only the release of tokenfeed that wrote it is sure to give the same tokens."
        if _INPUTS_KEY not in changes:
            return ""
        if not self._sources[0].can_be_recognised:
            return (
                " A generator's records can't be recognised a second time, as those of a list can."
            )
        if not self._sources[0].size:
            return ""
        known, pairs = set(marks), zip(self._sources, self.marks_of_inputs(), strict=True)
        new = next((source.name for source, mark in pairs if marks and mark not in known), "")
        advice = f" {new} is new, or has changed." if new else ""
        if (name := new or self._sources[0].name).startswith("hf:"):
            return advice + " To read an earlier commit, name it: hf://datasets/OWNER/NAME@COMMIT/…"
        if is_url(name):
            return advice
        return advice + " A copy of an input must keep its modification time, as with cp -p."


def differences(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [what for what in ours | theirs if ours.get(what) != theirs.get(what)]


def _ends(special_ids: dict[str, int]) -> list[int | None]:
    return [special_ids.get(role) for role in ("bos", "cls", "eos")]


def _hashes(values: dict[str, Any]) -> dict[str, str]:
    return {key: _hash(value) for key, value in values.items()}


def _hash(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
