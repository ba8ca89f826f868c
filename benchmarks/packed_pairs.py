"""One epoch of DPO with packed pairs, beside stock TRL with as many pairs in an update.

The variable DPO_PAIRS may name a file of JSON Lines, with the columns prompt, chosen and rejected.
"""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import datasets  # type: ignore[import-untyped]
import tokenizers
import torch
import transformers
import trl

import tokenfeed
from benchmarks import SAMPLES
from benchmarks.harness.data import Data, loader_of
from benchmarks.harness.result import TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import in_turn, milliseconds
from tokenfeed.integrations.trl import DPOTrainer

PAIRS = Path(os.environ.get("DPO_PAIRS", SAMPLES / "dpo" / "preferences.jsonl"))
VOCAB_SIZE, BATCH_SIZE, ROUNDS = 8192, 2, 3
FILLED = "Slots filled, %"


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


def trainer_of(kind: Any, data: Any, tokenizer: Any, folder: Path, pairs: int) -> Any:
    settings: dict[str, Any] = dict(use_cpu=True, bf16=False, activation_checkpointing=False)
    settings |= dict(disable_tqdm=True, logging_strategy="no", save_strategy="no", max_length=None)
    # By default TRL pads further, to a multiple of 128, which on a CPU only costs time.
    settings |= dict(per_device_train_batch_size=pairs, pad_to_multiple_of=None)
    args = trl.DPOConfig(str(folder), num_train_epochs=1, report_to=[], **settings)
    trainer = kind(llama(), llama(), args, train_dataset=data, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def dpo(data: Data) -> Result:
    if not PAIRS.exists():
        return Result(f"DPO: skipped, as there is no {PAIRS}")
    datasets.disable_progress_bars()
    lines = PAIRS.read_text().splitlines()
    records = [json.loads(line) for line in lines[: scaled(len(lines))]]
    # prepare leaves out pairs with equal sides, so TRL must not get them either.
    records = [record for record in records if record["chosen"] != record["rejected"]]
    tokenizer = tokenizer_for(records)
    corpus = tokenfeed.prepare(records, data.folder / "pairs", tokenizer=tokenizer, workers=1)
    longest = max(len(corpus.document(i)) for i in range(corpus.num_documents))
    rows: dict[str, Any] = dict(seq_len=longest + -longest % 128, batch_size=BATCH_SIZE)
    loader = loader_of(corpus, packing="best_fit", fields="transformers", **rows)
    pairs = round(len(records) / len(loader))
    make = partial(trainer_of, tokenizer=tokenizer, folder=data.folder, pairs=pairs)

    def figures(took: float, updates: int, tokens: int, slots: int) -> Figures:
        return {TIME: took, "Updates": updates, "Tokens": tokens, FILLED: 100 * tokens / slots}

    def ours() -> Figures:
        took = milliseconds(make(DPOTrainer, loader).train)
        slots = len(loader) * BATCH_SIZE * loader.seq_len  # Those of filler rows count too.
        return figures(took, len(loader), corpus.num_tokens, slots)

    def stock() -> Figures:
        trainer = make(trl.DPOTrainer, datasets.Dataset.from_list(records))
        took = milliseconds(trainer.train)
        masks = [batch["attention_mask"] for batch in trainer.get_train_dataloader()]
        tokens = sum(int(mask.sum()) for mask in masks)
        return figures(took, len(masks), tokens, sum(mask.numel() for mask in masks))

    trials = {f"ours ({BATCH_SIZE} x {loader.seq_len:,})": ours, f"TRL ({pairs} pairs)": stock}
    result = Result(f"An epoch of DPO on {len(records):,} pairs", in_turn(trials, ROUNDS), 1)
    result.expect("our slots filled, %", result.get("ours", FILLED), "at least", 97)
    result.expect_ratio("TRL", "ours", "at least", 1.4, TIME)
    return result
