"""Looks at the first records, for what only many of them together can show."""

import itertools
from dataclasses import replace

from tokenfeed._base import ShardError
from tokenfeed._tools.prepare.encoder import Encoder
from tokenfeed._tools.prepare.inputs import MEMORY_ADVICE, OutOfMemoryError, Source
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.records import BadRecordError, EmptyRecordError, ShapeError, listed
from tokenfeed._tools.prepare.sample import Sample
from tokenfeed._tools.prepare.shapes import sample_of
from tokenfeed._tools.tokenizers import Tokenizer

SKIP_ADVICE = " To leave such records out, pass --skip-bad."
_MOST_RECORDS = 1000
_MOST_CHARACTERS = 1 << 25
_LEAST_DNA = 10  # Letters, of all the records together.


class Survey:
    """Raises if none of them can be used. So a wrong file is refused before a tokenizer loads."""

    def __init__(self, sources: list[Source], options: Options) -> None:
        self._options, self._keys = options, options.keys
        self._samples: list[Sample] = []
        self._places: list[str] = []
        records = ((source, record) for source in sources for record in source.peek())
        failure, characters, has_empty = "", 0, False
        for source, record in itertools.islice(
            records, min(options.limit or _MOST_RECORDS, _MOST_RECORDS)
        ):
            try:
                self._samples.append(sample_of(record, self._keys))
                self._places.append(source.place(record.line))
            except MemoryError:
                text = f"{source.place(record.line)}: memory ran out. {MEMORY_ADVICE}"
                raise OutOfMemoryError(text) from None
            except EmptyRecordError:
                has_empty = True
            except (BadRecordError, RecursionError) as error:
                failure = failure or f"{source.place(record.line)}: {error}."
                # A wrong shape is only worth skipping if other records have a right one.
                if not options.skip_bad and (self._samples or not isinstance(error, ShapeError)):
                    raise ShardError(failure + SKIP_ADVICE) from None
            if (characters := characters + record.size) > _MOST_CHARACTERS:
                break
        if not self._samples:
            what = "only pairs with equal sides" if has_empty else "no records"
            raise ShardError(failure or f"{sources[0].name}: the inputs hold {what}.")
        if failure and not options.skip_bad:
            raise ShardError(failure + SKIP_ADVICE)
        self.storage = self._samples[0].storage
        self.is_all_text = not any(sample.replies for sample in self._samples)
        self._require_prompts()
        self._require_kept()

    def keys_for(self, tokenizer: Tokenizer) -> Keys:
        """The user's keys, with what the records say of how to read them."""
        joined = (sample for sample in self._samples if isinstance(sample.prompt, str))
        # A system prompt or a history is made of turns, so the rest is too.
        is_chat = any(sample.has_turns for sample in joined) and tokenizer.chat_template(False)
        labels = {sample.label for sample in self._samples} - {None}
        return replace(
            self._keys,
            chat=self._keys.chat or bool(is_chat),
            labels_are_flags=bool(labels) and (labels <= {0, 1} or labels == {-1, 1}),
        )

    def check_with(self, encoder: Encoder) -> None:
        if self._options.split_special is None:
            spelled = [i for i, s in enumerate(self._samples) if encoder.specials.are_text_in(s)]
            # One record shows no habit, unless it is a whole file of texts with EOS between them.
            is_habit = len(spelled) > 1 or any(
                encoder.specials.keep_coming_in(self._samples[i]) for i in spelled
            )
            if is_habit and len(spelled) > len(self._samples) / 10:
                raise ShardError(
                    f"{self._places[spelled[0]]}: {len(spelled):,} of the first "
                    f"{len(self._samples):,} records spell a special token, such as EOS, within "
                    "their text. Pass --split-special if that is only text, or --no-split-special "
                    "if it stands for the token."
                )
        if self.is_all_text:
            letters = "".join("".join(str(s.prompt)[:1000].split()) for s in self._samples)
            try:
                encoder.speller.refuse_dna(letters, _LEAST_DNA)
            except BadRecordError as error:
                raise ShardError(f"{self._places[0]}: {error}.") from None

    def _require_kept(self) -> None:
        found = dict.fromkeys(name for sample in self._samples for name in sample.columns or ())
        if missing := [name for name in self._keys.kept if name not in found]:
            raise ShardError(
                f"{self._places[0]}: --keep names {missing[0]!r}, but none of the first "
                f"{len(self._samples):,} record(s) has that. The columns found are "
                f"{listed(found)}. Give each name as it is spelled there, with a --keep of its own."
            )

    def _require_prompts(self) -> None:
        if any(sample.has_prompt for sample in self._samples) or "promptless" in self._keys.allowed:
            return
        raise ShardError(
            f"{self._places[0]}: the prompt is empty here, and in all of the first "
            f"{len(self._samples):,} record(s). Name its column with --prompt-key; for plain text, "
            "use --text-key; or pass --allow promptless."
        )
