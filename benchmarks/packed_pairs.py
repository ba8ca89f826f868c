"""One epoch of DPO with packed pairs, beside stock TRL with as many pairs in an update.

python benchmarks/packed_pairs.py [PAIRS.jsonl]  # With the columns prompt, chosen and rejected.
"""

import json
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets  # type: ignore[import-untyped]
import tokenizers
import torch
import transformers
import trl

import tokenfeed
from report import Report
from tokenfeed.integrations.trl import DPOMixin

SAMPLE = Path(__file__).parents[2] / "shared" / "data" / "dpo" / "preferences.jsonl"
VOCAB_SIZE, BATCH_SIZE, ROUNDS = 8192, 2, 3


class Trainer(DPOMixin, trl.DPOTrainer):
    pass


def tokenizer_for(records: list[dict[str, str]]) -> Any:
    """A small vocabulary, as with a real one nearly all of a tiny model would be its last layer."""
    found = tokenizers.ByteLevelBPETokenizer()
    texts = (text for record in records for text in record.values())
    found.train_from_iterator(texts, VOCAB_SIZE, special_tokens=["<eos>"], show_progress=False)
    fast: Any = transformers.PreTrainedTokenizerFast
    return fast(tokenizer_object=found._tokenizer, eos_token="<eos>")


def llama() -> Any:
    torch.manual_seed(0)
    sizes = dict(hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.AutoConfig.for_model("llama", vocab_size=VOCAB_SIZE, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


def trainer_of(kind: Any, data: Any, tokenizer: Any, folder: str, pairs: int) -> Any:
    settings: dict[str, Any] = dict(use_cpu=True, bf16=False, activation_checkpointing=False)
    settings |= dict(disable_tqdm=True, logging_strategy="no", save_strategy="no", max_length=None)
    # By default TRL pads further, to a multiple of 128, which on a CPU only costs time.
    settings |= dict(per_device_train_batch_size=pairs, pad_to_multiple_of=None)
    args = trl.DPOConfig(folder, num_train_epochs=1, report_to=[], **settings)
    trainer = kind(llama(), llama(), args, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def seconds_of(trainer: Any) -> float:
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started


def main() -> None:
    report, path = Report(), Path(sys.argv[1] if sys.argv[1:] else SAMPLE)
    if not path.exists():
        return report.note("DPO", f"skipped, as there is no {path}")
    datasets.disable_progress_bars()
    logging.disable(logging.WARNING)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    tokenizer = tokenizer_for(records)
    with tempfile.TemporaryDirectory() as folder:
        corpus = tokenfeed.prepare(path, Path(folder, "pairs"), tokenizer=tokenizer, workers=1)
        longest = max(len(corpus.document(i)) for i in range(corpus.num_documents))
        rows: dict[str, Any] = dict(seq_len=longest + -longest % 128, batch_size=BATCH_SIZE)
        loader = tokenfeed.Loader(
            corpus, packing="best_fit", shuffle=True, fields="transformers", **rows
        )
        pairs = round(len(records) / len(loader))
        runs = [(Trainer, loader), (trl.DPOTrainer, datasets.Dataset.from_list(records))]
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for (kind, data), taken in zip(runs, times, strict=True):
                taken.append(seconds_of(stock := trainer_of(kind, data, tokenizer, folder, pairs)))
        masks = [batch["attention_mask"] for batch in stock.get_train_dataloader()]
    tokens = sum(int(mask.sum()) for mask in masks)
    report.note(
        "Pairs; tokens, ours and TRL's", f"{len(records):,}; {corpus.num_tokens:,} and {tokens:,}"
    )
    report.note("Our batch; TRL's", f"{BATCH_SIZE} x {loader.seq_len:,}; {pairs} pairs")
    report.note("Updates, ours and TRL's", f"{len(loader)} and {len(masks)}")
    filled = corpus.num_tokens / (len(loader) * BATCH_SIZE * loader.seq_len)
    report.check("Slots filled, filler included", f"{filled:.1%}", "97%", filled >= 0.97)
    report.note("  by stock TRL", f"{tokens / sum(mask.numel() for mask in masks):.1%}")
    ours, theirs = map(statistics.median, times)
    report.note("An epoch, ours and stock TRL's", f"{ours:.1f} s and {theirs:.1f} s")
    report.check("  our speed beside TRL's", f"{theirs / ours:.2f}", "1.4", theirs / ours >= 1.4)
    report.finish()


if __name__ == "__main__":
    main()
