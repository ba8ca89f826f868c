"""Each task's record of its finished shards, from which a killed run continues."""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from tokenfeed._base import ShardError
from tokenfeed._formats.manifest import Manifest, ShardEntry
from tokenfeed._storage import disk
from tokenfeed._tools.prepare.tasks import Task
from tokenfeed._write import series

# A page of the journal is the file that holds one task's Progress.
_PAGE = re.compile(r"tokenfeed\.task-(\d+)\.json")
_SHARD = re.compile(r"\.?(tokenfeed-(\d+)-\d+)\..*")


@dataclass
class Progress:
    # A hash of each thing that decides the output, under the name that an error gives it.
    recipe: dict[str, str]
    tasks: int
    shards: list[ShardEntry] = field(default_factory=list)
    file: int = 0  # `file` and `record` say where in the inputs the next shard starts.
    record: int = 0
    skipped: int = 0
    empty: int = 0
    done: bool = False


class Journal:
    def __init__(self, folder: str, task: Task, recipe: dict[str, str]) -> None:
        self._folder, self._task, self._recipe = folder, task, recipe
        self._path = os.path.join(folder, f"tokenfeed.task-{task.number:05}.json")

    def published(self) -> Manifest | None:
        """The finished dataset's manifest, or None. Raises if other inputs or options made it."""
        if not Manifest.is_in(self._folder):
            return None
        manifest = Manifest.read(self._folder)
        if (manifest.prepare or {}).get("recipe") != self._recipe:
            raise ShardError(
                f"{self._folder}: the folder already holds a dataset, from other inputs or "
                "options, and tokenfeed never overwrites. Choose a new folder, or empty this one."
            )
        self._check_present(manifest.shards)
        for name in self._names():
            if _PAGE.fullmatch(name) or name.startswith(".tokenfeed"):
                disk.discard(os.path.join(self._folder, name))
        return manifest

    @contextlib.contextmanager
    def resumed(self) -> Iterator[Progress]:
        """Gives this task's progress so far, and holds a lock so that no other process runs it."""
        with self._locked():
            names = self._names()
            pages = self._pages()
            if Manifest.is_in(self._folder):  # Another task has just finished it.
                yield Progress(self._recipe, self._task.total, done=True)
                return
            for name in names:
                shard = _SHARD.fullmatch(name)
                if not (_PAGE.fullmatch(name) or (shard and int(shard[2]) in pages)):
                    series.refuse_data(self._folder, name)
            for page in pages.values():
                if page.shards:
                    self._check_recipe(page)
            progress = pages.get(self._task.number)
            if progress is None or not progress.shards:
                progress = Progress(self._recipe, self._task.total)
            self._check_present(progress.shards)
            self._remove_all_but(progress.shards)
            self.save(progress)
            try:
                yield progress
            except BaseException:
                if not progress.shards:
                    self._remove_all_but([])
                    disk.discard(self._path)
                raise

    def save(self, progress: Progress) -> None:
        disk.write_json(self._path, asdict(progress))

    def publish(self, template: Manifest) -> Manifest | None:
        """Writes the manifest if every task is done. Several tasks may safely do so at once."""
        try:
            pages = self._pages()
            found = [pages.get(number) for number in range(self._task.total)]
            done = [page for page in found if page and page.done and not self._changes(page)]
            if len(done) == len(found):
                self._write_manifest(template, done)
        except ShardError:
            if not Manifest.is_in(self._folder):
                raise
        return self.published()

    def _write_manifest(self, template: Manifest, pages: list[Progress]) -> None:
        counts = {key: sum(getattr(page, key) for page in pages) for key in ("skipped", "empty")}
        if not (shards := [shard for page in pages for shard in page.shards]):
            disk.discard(self._path)
            raise ShardError(
                f"{self._folder}: no dataset was made, as the inputs hold no documents, only "
                f"{counts['skipped']:,} bad records and {counts['empty']:,} empty ones."
            )
        self._check_present(shards)
        replace(template, shards=shards, prepare={"recipe": self._recipe, **counts}).write(
            self._folder
        )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        path = os.path.join(self._folder, f".tokenfeed.task-{self._task.number:05}.lock")
        with disk.writing(self._folder):
            os.makedirs(self._folder, exist_ok=True)
            lock = open(path, "ab")  # noqa: SIM115
        with lock:
            try:
                # Unlike a lock from flock, one from lockf is not inherited by forked workers.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error means that this file system has no locks, so go on without one.
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise ShardError(
                        f"{self._folder}: another `tokenfeed prepare` is writing here. Let it "
                        "finish, or choose another folder."
                    ) from None
            try:
                yield
            finally:
                disk.discard(path)

    def _names(self) -> list[str]:
        with disk.writing(self._folder):
            return sorted(os.listdir(self._folder))

    def _pages(self) -> dict[int, Progress]:
        pages = {}
        for found in filter(None, map(_PAGE.fullmatch, self._names())):
            try:
                with disk.json_in(path := os.path.join(self._folder, found[0])) as content:
                    shards = [ShardEntry(**shard) for shard in content.pop("shards")]
                    pages[int(found[1])] = Progress(**content, shards=shards)
            except ShardError:
                # A page that has vanished is no error: another task has just removed it.
                if os.path.exists(path):
                    raise
        return pages

    def _changes(self, page: Progress) -> list[str]:
        changes = [what for what, value in self._recipe.items() if page.recipe.get(what) != value]
        return changes + [f"the number of tasks, then {page.tasks}"] * (
            page.tasks != self._task.total
        )

    def _check_recipe(self, page: Progress) -> None:
        if changes := self._changes(page):
            raise ShardError(
                f"{self._folder}: the unfinished dataset here can't be continued, as this has "
                f"changed: {'; '.join(changes)}. Run the command as it was, or empty the folder."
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
