"""Trains a tiny ESM-2 as a masked language model.

python examples/protein_mlm.py
tokenfeed prepare proteins.fasta --out proteins --tokenizer esm2
python examples/protein_mlm.py proteins
"""

import argparse
import tempfile

import numpy as np
import torch
import transformers

import tokenfeed

CLS, PAD, EOS, UNK, MASK = 0, 1, 2, 3, 32


def write_repeats(folder: str) -> str:
    """Proteins that are each one residue over and over: something that is quick to learn."""
    random = np.random.default_rng(0)
    with tokenfeed.Writer(folder, dtype="uint8") as writer:
        for _ in range(1000):
            writer.add([CLS, *[random.integers(4, 24)] * random.integers(20, 60), EOS])
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tiny ESM-2.")
    parser.add_argument("dataset", nargs="?", help="by default, made-up data")
    options = parser.parse_args()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    ids = {"vocab_size": 33, "pad_token_id": PAD, "mask_token_id": MASK}
    config = transformers.AutoConfig.for_model(
        "esm", num_attention_heads=2, position_embedding_type="rotary", **sizes, **ids
    )
    model = transformers.AutoModelForMaskedLM.from_config(config)  # type: ignore[no-untyped-call]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with tempfile.TemporaryDirectory() as folder:
        loader = tokenfeed.Loader(
            tokenfeed.Corpus(options.dataset or write_repeats(folder)),
            seq_len=64,
            batch_size=16,
            packing="single",
            pad_id=PAD,
            shuffle=True,
            repeat=True,
            num_batches=60,
            transform=tokenfeed.MaskedLM(MASK, (4, 24), special_ids=(CLS, PAD, EOS, UNK)),
            fields=("input_ids", "labels", "attention_mask"),
        )
        for batch in loader:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step == 1 or loader.step % 10 == 0:
                print(f"step {loader.step:3}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
