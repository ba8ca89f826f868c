"""Runs a job while showing its progress, and then shows its summary."""

import itertools
import logging
import time

from tokenfeed import _display as display
from tokenfeed._formats.trees import Found
from tokenfeed._tools.prepare.inputs import File, Source
from tokenfeed._tools.prepare.job import Job
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.tasks import Task

_SKIPS_SHOWN = 10


def run(inputs: Found | Source, options: Options, task: Task | None) -> None:
    """Only the command has a `task`, and only its summary goes to standard output."""
    sources, strays = [inputs] if isinstance(inputs, Source) else [], []
    if isinstance(inputs, Found):
        sources, strays = [File(path, options) for path in inputs.files], inputs.strays
    skips = itertools.count()

    def on_skip(fault: str) -> None:
        if next(skips) < _SKIPS_SHOWN and not options.quiet:
            display.complain("Skipped", fault)

    job = Job(sources, options, task)
    # The job's workers are forked first, because the progress bar starts a thread.
    with job.started():
        started = time.perf_counter()
        with display.progress("Tokenising", job.total, is_shown=not options.quiet) as advance:
            job.run(advance, on_skip)
        seconds = time.perf_counter() - started

    out = str(options.out)
    if task and job.manifest is None:
        facts = {"task": f"{task.number} of {task.total} is done; the last to end finishes {out}"}
    else:
        assert job.manifest
        facts = display.dataset_facts(out, job.manifest)
    facts |= job.facts() | display.facts_of_strays(strays)
    if job.new_tokens:
        facts["time"] = f"{seconds:,.2f} s, {job.new_tokens / seconds:,.0f} tokens/s"
    for label, text in facts.items():
        logging.getLogger("tokenfeed").info("prepare: %s: %s", label, text)
    if not options.quiet:
        display.print_facts(facts, stderr=task is None)
