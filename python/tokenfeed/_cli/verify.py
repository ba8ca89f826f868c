"""`tokenfeed verify`: reads everything, and reports all damage."""

import typer

from tokenfeed import _display as display
from tokenfeed._cli import options
from tokenfeed._tools.verify import Verification


def verify(
    paths: options.Paths,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    vocab_size: options.VocabSize = None,
    label_masks: options.LabelMasks = None,
    index_dir: options.IndexDir = None,
) -> None:
    """Read everything: check indexes, the range of ids and checksums. Exits with 1 on damage."""
    job = Verification(paths, io="pread", **options.of_corpus(locals()))
    faults, shards = 0, f"{len(job.shards):,} shard(s)"
    with display.progress("Verifying", len(job.shards)) as advance:
        for fault in job.faults(advance):
            display.complain("Damage", fault)
            faults += 1
    if faults:
        display.print_facts({"result": f"{faults:,} fault(s) in {shards}"})
        raise typer.Exit(1)
    ids = f"from {min(job.ids):,} to {max(job.ids):,}" if job.ids else "none"
    display.print_facts(
        {
            "tokens": f"{job.check_together():,} in {shards}",
            "ids": ids + ("; pass --vocab-size to check them" if job.lacks_vocabulary else ""),
            "checksums": f"{job.checksums:,} match" if job.checksums else "none are stored",
            "result": "no damage found",
        }
    )
