"""From a FASTA file to a tiny trained ESM-2, and the proteins that it finds hardest.

python examples/protein_mlm.py
python examples/protein_mlm.py proteins.fasta --steps 300
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy

import tokenfeed

CLS, PAD, EOS, UNK, MASK = 0, 1, 2, 3, 32
RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
# A protein longer than a row is cropped at a new place in each epoch, and keeps CLS and EOS.
ROWS: dict[str, Any] = dict(seq_len=64, batch_size=16, packing="single", overflow="crop")
ROWS |= dict(pad_id=PAD, fields=("input_ids", "labels", "attention_mask"))


def write_fasta(path: Path) -> Path:
    """Most proteins repeat one residue, which is quick to learn. Every hundredth is random."""
    chance = random.Random(0)
    with path.open("w") as file:
        for i in range(1, 1001):
            name, residues = ("repeat", chance.choice(RESIDUES)) if i % 100 else ("noise", RESIDUES)
            sequence = "".join(chance.choices(residues, k=chance.randint(40, 120)))
            file.write(f">{name}_{i}\n{sequence}\n")
    return path


def masking(rate: float) -> tokenfeed.MaskedLM:
    return tokenfeed.MaskedLM(MASK, (4, 24), special_ids=(CLS, PAD, EOS, UNK), rate=rate)


def tiny_esm() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    ids = {"vocab_size": 33, "pad_token_id": PAD, "mask_token_id": MASK}
    config = transformers.AutoConfig.for_model(
        "esm", num_attention_heads=2, position_embedding_type="rotary", **sizes, **ids
    )
    return transformers.AutoModelForMaskedLM.from_config(config)  # type: ignore[no-untyped-call]


def train(model: Any, corpus: tokenfeed.Corpus, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = tokenfeed.Loader(
        corpus, shuffle=True, repeat=True, num_batches=steps, transform=masking(rate := 0.3), **ROWS
    )
    for batch in loader:
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if loader.step == 1 or loader.step % 10 == 0:
            print(f"step {loader.step:3}  mask rate {rate:.2f}  loss {loss.item():.3f}")
        loader.set_transform(masking(rate := 0.3 - 0.15 * loader.step / steps))


@torch.no_grad()
def validate(model: Any, corpus: tokenfeed.Corpus) -> list[tuple[float, str | None]]:
    """The loss and the id of each protein in which a residue was masked."""
    loader, found = tokenfeed.Loader(corpus, transform=masking(0.15), **ROWS), []
    for step, batch in enumerate(loader):
        rows = zip(model(**batch).logits, batch["labels"], loader.explain(step), strict=True)
        for logits, labels, pieces in rows:
            if (labels != -100).any():
                name = corpus.document_id(corpus.find(pieces[0]))
                found.append((cross_entropy(logits, labels).item(), name))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tiny ESM-2.")
    parser.add_argument("fasta", nargs="?", help="by default, made-up proteins")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fasta = options.fasta or write_fasta(Path(folder, "made_up.fasta"))
        corpus = tokenfeed.prepare(fasta, Path(folder, "tokens"), tokenizer="esm2")
        training, validation = corpus.split(8, 2)
        train(model := tiny_esm(), training, options.steps)
        found = validate(model.eval(), validation)
    print("The highest validation losses:")
    for loss, name in sorted(found, key=lambda each: -each[0])[:5]:
        print(f"  {loss:.3f}  {name}")


if __name__ == "__main__":
    main()
