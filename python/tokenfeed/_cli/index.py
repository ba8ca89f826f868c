"""`tokenfeed index`: saves the scan for document boundaries."""

from typing import Annotated

import typer

from tokenfeed import _display as display
from tokenfeed._cli import options
from tokenfeed._formats.opening import Options
from tokenfeed._tools.index import Indexing


def index(
    paths: options.Paths,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    index_dir: Annotated[
        str | None, typer.Option(help="Where to write. Default: beside the shards.")
    ] = None,
) -> None:
    """Store where documents end, so that no rank has to scan for them. Batches stay the same."""
    chosen = Options(io="pread", **options.of_corpus(locals()))
    job = Indexing(paths, chosen)
    with display.progress("Indexing", len(job.shards)) as advance:
        job.run(advance)
    facts = {"shards": ", ".join(f"{n:,} {outcome}" for outcome, n in job.outcomes.items() if n)}
    if job.outcomes["indexed"]:
        facts["boundaries"] = f"{job.entries:,} written"
        if not job.entries:
            display.complain("Warning", f"id {chosen.delimiter} does not occur in those shards.")
    if index_dir is not None:
        facts["to use them"] = f"Corpus(..., index_dir={index_dir!r})"
    display.print_facts(facts)
