"""Embeds proteins in order of length with a tiny ESM, beside transformers' own padding."""

from collections.abc import Callable, Iterator
from functools import partial
from tempfile import mkdtemp
from typing import Any, TypeAlias

import numpy as np
import torch
import transformers

import tokenfeed
from benchmarks import SAMPLES
from benchmarks.harness.data import Data
from benchmarks.harness.result import TIME, Figures, Result
from benchmarks.harness.sizes import scaled
from benchmarks.harness.timing import Stopwatch, in_turn, time_to_drain
from tokenfeed import Corpus, Loader
from tokenfeed._tools.tokenizers.built_in import Esm2

PROTEINS = SAMPLES / "protein" / "ecoli_UP000000625.fasta"
SEQ_LEN, BATCH_SIZE, WIDTH, ROUNDS, PAD_ID = 1024, 16, 64, 3, 1
FILLED = "Slots filled, %"
# The ids, the mask, and each row's protein, which is -1 for a row of padding.
Batches: TypeAlias = Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]


def esm() -> Any:
    torch.manual_seed(0)
    sizes = dict(hidden_size=WIDTH, intermediate_size=4 * WIDTH, num_attention_heads=2)
    kind: dict[str, Any] = dict(position_embedding_type="rotary", pad_token_id=PAD_ID)
    config = transformers.AutoConfig.for_model(
        "esm", vocab_size=len(Esm2().ids), num_hidden_layers=1, **sizes, **kind
    )
    return transformers.AutoModel.from_config(config).eval()  # type: ignore[no-untyped-call]


def rows(corpus: Corpus, **options: Any) -> Loader:
    options |= dict(seq_len=SEQ_LEN, batch_size=BATCH_SIZE, packing="single", overflow="truncate")
    fields = ("input_ids", "attention_mask", "document_numbers")
    return Loader(corpus, fields=fields, pad_id=PAD_ID, **options)


def ours(source: Callable[[], Corpus], trim: int) -> Batches:
    corpus = source()
    order = np.argsort(corpus.lengths(), kind="stable")
    proteins = torch.from_numpy(np.append(order, -1))
    for batch in rows(corpus.select(order), trim=trim):
        yield batch["input_ids"], batch["attention_mask"], proteins[batch["document_numbers"][:, 0]]


def theirs(items: list[Any], pad: Callable[[list[Any]], Any]) -> Batches:
    order = sorted(range(len(items)), key=lambda i: len(items[i]))
    for first in range(0, len(order), BATCH_SIZE):
        numbers = order[first : first + BATCH_SIZE]
        batch = pad([items[i] for i in numbers])
        yield batch["input_ids"], batch["attention_mask"], torch.tensor(numbers)


def embed(model: Any, batches: Batches, count: int) -> torch.Tensor:
    found = torch.zeros(count + 1, WIDTH)  # The last line takes the rows of padding.
    with torch.inference_mode():
        for ids, mask, numbers in batches:
            states = model(input_ids=ids, attention_mask=mask).last_hidden_state
            found[numbers] = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return found[:-1]


def filled(masks: Iterator[torch.Tensor]) -> Figures:
    tokens, slots = np.sum([(int(mask.sum()), mask.numel()) for mask in masks], axis=0)
    return {FILLED: 100 * tokens / slots}


def proteins(data: Data) -> Result:
    if not PROTEINS.exists():
        return Result(f"Embedding: skipped, as there is no {PROTEINS}")
    torch.set_num_threads(1)
    entries = PROTEINS.read_text().split("\n>")
    texts = ["".join(entry.splitlines()[1:]) for entry in entries[: scaled(len(entries))]]
    (vocabulary := data.folder / "vocab.txt").write_text("\n".join(Esm2().ids))
    esm_tokenizer: Any = transformers.EsmTokenizer
    tokenizer, model = esm_tokenizer(str(vocabulary)), esm()
    embeddings: dict[str, torch.Tensor] = {}
    encode = partial(tokenizer, truncation=True, max_length=SEQ_LEN)

    def prepare() -> Corpus:
        folder = mkdtemp(dir=data.folder)
        return tokenfeed.prepare(iter(texts), folder, tokenizer="esm2", workers=1, quiet=True)

    def pad(ids: list[list[int]]) -> Any:
        return tokenizer.pad({"input_ids": ids}, return_tensors="pt")

    def trial(name: str) -> Figures:
        watch = Stopwatch()
        embeddings[name] = embed(model, sides[name](), len(texts))
        return {TIME: watch.ms(), "Without the model, ms": time_to_drain(sides[name]())[TIME]}

    corpus = prepare()
    sides = {
        "tokenfeed": partial(ours, lambda: corpus, 8),
        "tokenfeed, trim=1": partial(ours, lambda: corpus, 1),
        "tokenfeed, with prepare": partial(ours, prepare, 8),
        "transformers": partial(theirs, texts, partial(encode, padding=True, return_tensors="pt")),
        "transformers, tokenised before": partial(theirs, encode(texts)["input_ids"], pad),
    }
    figures = in_turn({name: partial(trial, name) for name in sides}, ROUNDS)
    result = Result(f"Embedding {len(texts):,} proteins in order of length", figures, 2)
    for name, side in sides.items():
        figures[name] |= filled(mask for _, mask, _ in side())
    shuffled: list[dict[str, Any]] = [{}, dict(trim=8), dict(trim=8, balance=8)]
    for options in shuffled:
        name = ", ".join(["shuffled", *(f"{key}={value}" for key, value in options.items())])
        figures[name] = filled(b["attention_mask"] for b in rows(corpus, shuffle=True, **options))

    # A protein that is cut ends in a residue here, but in <eos> from the tokenizer.
    is_whole = torch.from_numpy(corpus.lengths() <= SEQ_LEN)
    gaps = torch.stack([each - embeddings["transformers"] for each in embeddings.values()])
    differs = ~(gaps.abs().amax((0, 2)) < 1e-5)
    figures["tokenfeed"]["Cut, and so embedded otherwise"] = int(differs[~is_whole].sum())
    result.expect(
        "whole proteins whose embeddings differ", int(differs[is_whole].sum()), "exactly", 0
    )
    result.expect_ratio("transformers", "tokenfeed", "at least", 1, TIME)
    return result
