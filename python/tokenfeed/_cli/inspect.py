"""`tokenfeed inspect`: what a corpus holds, and how it would pack."""

import json
from typing import Annotated, Any

import typer

from tokenfeed import _core
from tokenfeed import _display as display
from tokenfeed._base import check
from tokenfeed._cli import options
from tokenfeed._tools.inspect import opened, report_on

_BAR_WIDTH = 40


def inspect(
    paths: options.Paths,
    eos_id: options.EosId = None,
    bos_id: options.BosId = None,
    dtype: options.Dtype = None,
    format: options.Format = None,
    label_masks: options.LabelMasks = None,
    index_dir: options.IndexDir = None,
    seq_len: Annotated[
        int | None, typer.Option(help="Compare the packings at this length.")
    ] = None,
    show: Annotated[int, typer.Option(help="Print this many documents.")] = 0,
    tokenizer: Annotated[
        str | None, typer.Option(help="Decodes what is shown. Default: the dataset's own.")
    ] = None,
    as_json: options.Json = False,
    lanes: options.Lanes = None,
) -> None:
    """Show a corpus's format, size and document lengths, and what each packing would lose."""
    seq_len = check.optional_integer("--seq-len", seq_len, 1, check.MAX_SEQ_LEN)
    lanes = check.optional_integer("--lanes", lanes, 1, _core.MOST_LANES)
    show = check.integer("--show", show, 0, check.MAX_COUNT)
    corpus = opened(paths, **options.of_corpus(locals()))
    report = report_on(corpus, seq_len, lanes, show, tokenizer)
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    unit = "pairs" if report["pairs"] else "documents"
    facts = {
        "format": report["format"],
        "dtype": report["dtype"],
        "shards": f"{report['shards']:,}",
        "tokens": f"{report['tokens']:,}" + (", with loss weights" * report["loss_weights"]),
        unit: "none; pass --eos-id or --bos-id if they have a delimiter",
    }
    if report["documents"] is not None:
        facts[unit] = f"{report['documents']:,}, boundaries: {report['boundaries']}"
    if report["documents"]:
        mean = report["tokens"] / report["documents"]
        facts["lengths"] = f"{report['shortest']:,} to {report['longest']:,}, mean {mean:,.1f}"
    for side, lengths in report.get("sides", {}).items():
        facts[side] = "{shortest:,} to {longest:,}, mean {mean:,.1f}".format(**lengths)
    if "columns" in report:
        facts["columns"] = ", ".join(report["columns"])
    if report["tokenizer"]:
        facts["tokenizer"] = str(report["tokenizer"])
    display.print_facts(facts)

    if buckets := report.get("histogram"):
        print(f"\n{'length':>19} {unit:>13}")
        most = max(bucket["documents"] for bucket in buckets)
        for bucket in buckets:
            span = "{from:,} to {to:,}".format(**bucket)
            bar = "#" * -(-_BAR_WIDTH * bucket["documents"] // most)
            print(f"{span:>19} {bucket['documents']:>13,}  {bar}".rstrip())
    if packings := report.get("packings"):
        print(
            f"\n{'packing':<9}{'overflow':<9}{'rows':>14}{'fill':>9}{'truncated':>17}{'dropped':>17}"
        )
        for row in packings:
            losses = "{truncated_tokens:>17,}{dropped_tokens:>17,}".format(**row)
            print("{packing:<9}{overflow:<9}{rows:>14,}{fill:>9.2%}".format(**row) + losses)
        for cuts in (row["cuts"] for row in packings if "cuts" in row):
            print(f"dense makes {cuts:,} cut(s), besides those in documents longer than a row.")
    for number, parts in enumerate(report.get("shown", ())):
        title = unit[:-1] if report["documents"] else "run of tokens"
        print(f"\n{title} {number}")
        for part in parts:
            label = f"{part['part']} ({part['tokens']:,}):"
            print(f"  {label:<16} {display.escaped(part['text'])}")
