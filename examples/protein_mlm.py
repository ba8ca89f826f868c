"""From a FASTA file to a tiny trained ESM-2, and an embedding for every protein.

python examples/protein_mlm.py
python examples/protein_mlm.py proteins.fasta clusters.tsv --epochs 20
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import cosine_similarity

import tokenfeed

CLS, PAD, EOS, UNK, MASK = 0, 1, 2, 3, 32
RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
# A protein longer than a row is cropped at a new place in each epoch, and keeps CLS and EOS.
ROWS: dict[str, Any] = dict(seq_len=64, batch_size=16, packing="single", overflow="crop")
ROWS |= dict(pad_id=PAD, trim=8)
FOR_LOSS = ("input_ids", "labels", "attention_mask")


def make_up(fasta: Path, clusters: Path) -> tuple[Path, Path]:
    """Each protein repeats one residue, which is quick to learn. A cluster's members share it."""
    chance = random.Random(0)
    with fasta.open("w") as sequences, clusters.open("w") as table:
        for cluster in range(200):
            residue = chance.choice(RESIDUES)
            for member in range(chance.choice([1, 1, 2, 20])):
                name = f"{residue}_{cluster}_{member}"
                sequences.write(f">{name}\n{residue * chance.randint(20, 60)}\n")
                table.write(f"{cluster}\t{name}\n")
    return fasta, clusters


def one_of_each(clusters: list[str], epochs: int) -> list[int]:
    """For each epoch in turn, the number of one member of each cluster, in a random order."""
    chance, drawn = np.random.RandomState(0), []
    for _ in range(epochs):
        order = chance.permutation(len(clusters))
        firsts = np.unique(np.array(clusters)[order], return_index=True)[1]
        drawn += chance.permutation(order[firsts]).tolist()
    return drawn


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


def train(model: Any, corpus: tokenfeed.Corpus) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = tokenfeed.Loader(corpus, transform=masking(rate := 0.3), fields=FOR_LOSS, **ROWS)
    for batch in loader:
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if loader.step == 1 or loader.step % 10 == 0:
            print(f"step {loader.step:3}  mask rate {rate:.2f}  loss {loss.item():.3f}")
        loader.set_transform(masking(rate := 0.3 - 0.15 * loader.step / len(loader)))


@torch.no_grad()
def validate(model: Any, corpus: tokenfeed.Corpus) -> float:
    loader = tokenfeed.Loader(corpus, transform=masking(0.15), fields=FOR_LOSS, **ROWS)
    return float(np.mean([model(**batch).loss.item() for batch in loader]))


@torch.no_grad()
def embed(model: Any, corpus: tokenfeed.Corpus) -> dict[str, torch.Tensor]:
    """The mean of each protein's last states. In order of length, a batch has little padding."""
    corpus = corpus.select(np.argsort(corpus.lengths()))
    ids = corpus.column("id")
    embeddings: dict[str, torch.Tensor] = {}
    fields = ("input_ids", "attention_mask", "document_numbers")
    for batch in tokenfeed.Loader(corpus, fields=fields, **ROWS):
        numbers, mask = batch.pop("document_numbers")[:, 0], batch["attention_mask"][..., None]
        means = (model.esm(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        embeddings |= {ids[n]: means[row] for row, n in enumerate(numbers.tolist()) if n >= 0}
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tiny ESM-2.")
    parser.add_argument("fasta", nargs="?", type=Path, help="by default, made-up proteins")
    parser.add_argument("clusters", nargs="?", type=Path, help="lines of a cluster and an id")
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fasta, table = options.fasta, options.clusters
        if fasta is None:
            fasta, table = make_up(Path(folder, "made_up.fasta"), Path(folder, "clusters.tsv"))
        proteins = tokenfeed.prepare(fasta, Path(folder, "tokens"), tokenizer="esm2")
        cluster_of = {id: id for id in proteins.column("id")}  # Without a table, each is alone.
        if table:
            lines = table.read_text().splitlines()
            cluster_of = {id: cluster for cluster, id in map(str.split, lines)}

        def clusters_in(corpus: tokenfeed.Corpus) -> list[str]:
            return [cluster_of[id] for id in corpus.column("id")]

        training, held_out = proteins.split(9, 1, seed=0, groups=clusters_in(proteins))
        drawn = one_of_each(clusters_in(training), options.epochs)
        train(model := tiny_esm(), training.select(drawn))
        print(f"Validation loss: {validate(model.eval(), held_out):.3f}")
        embeddings = embed(model, proteins)
    print(f"Embedded {len(embeddings):,} of {proteins.num_documents:,} proteins.")
    (name, own), *others = embeddings.items()
    others.sort(key=lambda other: -float(cosine_similarity(own, other[1], dim=0)))
    print(f"Most like {name}:", *(id for id, _ in others[:5]))


if __name__ == "__main__":
    main()
