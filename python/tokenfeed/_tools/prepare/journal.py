"""Each task's record of its finished shards, from which a killed run continues.

A task has a page, which is a small file that is replaced after each shard, and two logs, which
only grow: its finished shards, and the records that it skipped. The page says how many bytes of
each log count, so whatever a killed run added after its last page is ignored. Task 0 also
notes a hash of each input, so that an error can name the one that has changed.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, BinaryIO

from tokenfeed._base import ShardError
from tokenfeed._formats.kinds import KindError, Kinds, merged
from tokenfeed._formats.manifest import Manifest, ShardEntry
from tokenfeed._storage import disk
from tokenfeed._storage.storage import LOCAL, parsing
from tokenfeed._tools.prepare.recipe import Recipe, differences
from tokenfeed._tools.prepare.summary import RENDERED, Tally
from tokenfeed._tools.prepare.tasks import Task
from tokenfeed._write import series

_PAGE = re.compile(r"tokenfeed\.task-(\d+)\.json")
_SHARD = re.compile(r"\.?(tokenfeed-(\d+)-\d+)\..*")
_SKIPPED = re.compile(r"tokenfeed\.skipped-\d+\.jsonl")


@dataclass
class Progress:
    """What a page holds."""

    # A hash of each thing that decides the output, under the name that an error gives it.
    recipe: dict[str, str]
    tasks: int
    num_shards: int = 0
    log_bytes: tuple[int, int] = (0, 0)
    # Where the next shard starts: the input's index, and a place in that, as `Piece` counts them.
    file: int = 0
    record: int = 0
    tally: Tally = field(default_factory=Tally)
    done: bool = False
    kinds: Kinds = field(default_factory=dict)  # Of the kept columns so far.

    def __post_init__(self) -> None:
        *totals, notes = astuple(self.tally)
        counts = [self.tasks, self.num_shards, *self.log_bytes, self.file, self.record, *totals]
        counts += (count for names in notes.values() for count in names.values())
        if not all(type(count) is int and 0 <= count < 2**63 for count in counts):
            raise ValueError("a count is no whole number")


class Journal:
    def __init__(self, folder: str, task: Task, recipe: Recipe) -> None:
        self._folder, self._task = folder, task
        self._recipe, self._whole_recipe = recipe, recipe.to_continue
        self._path = os.path.join(folder, f"tokenfeed.task-{task.number:05}.json")
        self._log_paths = self._logs_of(task.number)
        self._marks_path = os.path.join(folder, ".tokenfeed.inputs")
        self._logs: dict[int, BinaryIO] = {}
        self.shards: list[ShardEntry] = []  # This task's, from earlier runs.

    def published(self) -> Manifest | None:
        """The finished dataset's manifest, or None. Raises if other inputs or options made it."""
        if not Manifest.is_in(LOCAL, self._folder):
            return None
        manifest = Manifest.read(LOCAL, self._folder)
        if changes := self._recipe.changes_since(manifest):
            raise ShardError(
                f"{self._folder}: the folder already holds a dataset, and tokenfeed never "
                f"overwrites. What differs: {'; '.join(changes)}.{self._recipe.advice_on(changes)} "
                f"To use that dataset as it is, open it with Corpus(out): "
                f"Corpus({self._folder!r}). Otherwise choose a new folder, or empty this one."
            )
        self._check_present(manifest.shards)
        for name in self._names():
            if _PAGE.fullmatch(name) or name.startswith(".tokenfeed"):
                disk.discard(os.path.join(self._folder, name))
        return manifest

    def lists_of_skipped(self) -> str:
        """The path of the list of skipped records, a glob if there are several, or ""."""
        names = list(filter(_SKIPPED.fullmatch, self._names()))
        name = names[0] if len(names) == 1 else "tokenfeed.skipped-*.jsonl"
        return os.path.join(self._folder, name) if names else ""

    @contextlib.contextmanager
    def resumed(self, *, wait: bool) -> Iterator[Progress]:
        """Gives this task's progress so far, and holds a lock so that no other process runs it."""
        lock = os.path.join(self._folder, f".tokenfeed.task-{self._task.number:05}.lock")
        with disk.locked(lock, wait=wait) as is_held:
            if not is_held:
                raise ShardError(
                    f"{self._folder}: another `tokenfeed prepare` is writing here. Let it finish, "
                    "or choose another folder."
                )
            names, pages = self._names(), self._pages()
            if Manifest.is_in(LOCAL, self._folder):  # Another task has just finished it.
                yield Progress(self._whole_recipe, self._task.total, done=True)
                return
            progress = self._continued(names, pages)
            try:
                yield progress
            except BaseException:
                if not progress.num_shards and not progress.done:
                    self._remove_all_but([])
                    self._remove_journal()
                raise
            finally:
                while self._logs:
                    with contextlib.suppress(OSError):
                        self._logs.popitem()[1].close()

    def skip(self, file: str, unit: str, place: int, cause: str) -> None:
        self._append(1, {"file": file, unit: place, "cause": cause})

    def save(self, progress: Progress, shards: Sequence[ShardEntry]) -> None:
        """Records that all of this task's `shards` are finished, and what `skip` was given."""
        for shard in shards[progress.num_shards :]:
            self._append(0, asdict(shard))
        sizes = list(progress.log_bytes)
        for which, log in self._logs.items():
            with disk.writing(log.name):
                log.flush()
                if log.tell() != sizes[which]:
                    os.fsync(log.fileno())
                sizes[which] = log.tell()
        changes: dict[str, Any] = {"num_shards": len(shards), "log_bytes": tuple(sizes)}
        disk.write_json(self._path, asdict(replace(progress, **changes)))
        vars(progress).update(changes)

    def publish(self, template: Manifest) -> Manifest | None:
        """Writes the manifest if every task is done. Several tasks may safely do so at once."""
        try:
            pages = self._pages()
            self._check_recipes(pages)
            found = [pages.get(number) for number in range(self._task.total)]
            done = [page for page in found if page and page.done and not self._changes(page)]
            if len(done) == len(found):
                self._write_manifest(template, done)
            elif all(page and page.done for page in found):
                self._check_recipes(pages, even_if_empty=True)
        except ShardError:
            if not Manifest.is_in(LOCAL, self._folder):
                raise
        return self.published()

    def _continued(self, names: list[str], pages: dict[int, Progress]) -> Progress:
        """This task's progress, with the folder put back to how it was then."""
        for name in names:
            shard = _SHARD.fullmatch(name)
            is_ours = shard and int(shard[2]) in pages
            if not (is_ours or _PAGE.fullmatch(name) or _SKIPPED.fullmatch(name)):
                series.refuse_data(self._folder, name)
        self._check_recipes(pages)
        progress = pages.get(self._task.number)
        if progress is None or not progress.num_shards:
            progress = Progress(self._whole_recipe, self._task.total)
            if not self._task.number:
                with disk.writing(self._marks_path), open(self._marks_path, "wb") as file:
                    file.write(b" ".join(self._recipe.marks_of_inputs()))
        self.shards = self._shards_of(self._task.number, progress)
        self._check_present(self.shards)
        self._remove_all_but(self.shards)
        for path, size in zip(self._log_paths, progress.log_bytes, strict=True):
            with disk.writing(path):
                os.truncate(path, size) if size else disk.discard(path)
        self.save(progress, self.shards)
        return progress

    def _write_manifest(self, template: Manifest, pages: list[Progress]) -> None:
        tally = Tally()
        kinds: Kinds = {}
        for number, page in enumerate(pages):
            tally.add(page.tally)
            try:
                kinds = merged(kinds, page.kinds)
            except KindError as error:
                raise ShardError(
                    f"{self._folder}: in the inputs of task {number}, {error}. Then start again in "
                    "an empty folder."
                ) from None
        shards = [shard for n, page in enumerate(pages) for shard in self._shards_of(n, page)]
        if not shards:
            self._remove_journal()
            advice = " Without --skip-bad, the first bad one is explained."
            raise ShardError(
                f"{self._folder}: no dataset was made, as the inputs hold no documents, only "
                f"{tally.facts()['skipped']}." + advice * bool(tally.left_out("bad"))
            )
        self._check_present(shards)
        prepare = {"recipe": self._recipe.hashes, "tally": asdict(tally)}
        tokenizer = dict(template.tokenizer or {})
        if RENDERED[0] not in tally.notes:  # The template then has no bearing on the tokens.
            tokenizer.pop("chat_template", None)
        replace(template, shards=shards, prepare=prepare, tokenizer=tokenizer).write(self._folder)

    def _logs_of(self, task: int) -> list[str]:
        names = f".tokenfeed.task-{task:05}.shards", f"tokenfeed.skipped-{task:05}.jsonl"
        return [os.path.join(self._folder, name) for name in names]

    def _append(self, which: int, entry: dict[str, Any]) -> None:
        with disk.writing(path := self._log_paths[which]):
            if which not in self._logs:
                self._logs[which] = open(path, "ab")  # noqa: SIM115
            self._logs[which].write(json.dumps(entry).encode() + b"\n")

    def _shards_of(self, task: int, page: Progress) -> list[ShardEntry]:
        if not page.num_shards:
            return []
        lines = LOCAL.read(path := self._logs_of(task)[0])[: page.log_bytes[0]].splitlines()
        with parsing(path):
            return [ShardEntry(**json.loads(lines[i])) for i in range(page.num_shards)]

    def _names(self) -> list[str]:
        with disk.writing(self._folder):
            return sorted(os.listdir(self._folder))

    def _pages(self) -> dict[int, Progress]:
        pages = {}
        for found in filter(None, map(_PAGE.fullmatch, self._names())):
            try:
                with LOCAL.json_in(path := os.path.join(self._folder, found[0])) as content:
                    if "shards" in content:  # The first release's page, which lists them itself.
                        page = Progress(content["recipe"], content["tasks"], len(content["shards"]))
                    else:
                        page = Progress(**content | {"tally": Tally.of_stored(content["tally"])})
                    pages[int(found[1])] = page
            except ShardError:
                # A page that has vanished is no error: another task has just removed it.
                if os.path.exists(path):
                    raise
        return pages

    def _changes(self, page: Progress) -> list[str]:
        changes = differences(self._whole_recipe, page.recipe)
        return changes + [f"the number of tasks, then {page.tasks}"] * (
            page.tasks != self._task.total
        )

    def _check_recipes(self, pages: dict[int, Progress], *, even_if_empty: bool = False) -> None:
        for number, page in pages.items():
            if (page.num_shards or even_if_empty) and (changes := self._changes(page)):
                who = "" if number == self._task.number else f" since task {number} ran"
                has_marks = LOCAL.is_file(self._marks_path)
                marks = LOCAL.read(self._marks_path).split() if has_marks else []
                raise ShardError(
                    f"{self._folder}: the unfinished dataset here can't be continued, as this has "
                    f"changed{who}: {'; '.join(changes)}. Run the command as it was, or empty the "
                    f"folder.{self._recipe.advice_on(changes, marks)}"
                )

    def _check_present(self, shards: list[ShardEntry]) -> None:
        for shard in shards:
            for suffix, file in shard.files.items():
                path = os.path.join(self._folder, shard.name + suffix)
                if not os.path.isfile(path) or os.path.getsize(path) != file["bytes"]:
                    raise ShardError(
                        f"{path}: this file was finished earlier, but is now missing or changed. "
                        "Restore it, or empty the folder and start again."
                    )

    def _remove_all_but(self, shards: list[ShardEntry]) -> None:
        """Removes this task's shard files, finished or not, except those of `shards`."""
        kept = {shard.name for shard in shards}
        for found in filter(None, map(_SHARD.fullmatch, self._names())):
            if int(found[2]) == self._task.number and found[1] not in kept:
                disk.discard(os.path.join(self._folder, found[0]))

    def _remove_journal(self) -> None:
        for path in (self._path, *self._log_paths, *[self._marks_path] * (not self._task.number)):
            disk.discard(path)
