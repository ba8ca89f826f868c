"""Direct preference optimisation of a tiny model.

python examples/dpo.py
python examples/dpo.py DATASET --vocab-size 49152  # A folder of pairs from `tokenfeed prepare`.
"""

import argparse
import copy
import tempfile

import torch
from torch import nn

import tokenfeed


def write_pairs(folder: str) -> str:
    with tokenfeed.Writer(folder, dtype="uint8") as writer:
        for i in range(500):
            prompt = f"Here is gift {i}. ".encode()
            writer.add_pair(prompt + b"Thank you!", prompt + b"Go away.", len(prompt))
    return folder


def margin(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """How much likelier each chosen completion is than the rejected one, as a logarithm."""
    chosen, rejected = (
        # The targets are -100 on the prompt and on padding, which therefore add nothing.
        -nn.functional.cross_entropy(
            model(batch[f"{side}_input_ids"]).mT, batch[f"{side}_targets"], reduction="none"
        ).sum(1)
        for side in ("chosen", "rejected")
    )
    return chosen - rejected


def main() -> None:
    parser = argparse.ArgumentParser(description="DPO of a tiny model.")
    parser.add_argument("dataset", nargs="?", help="by default, made-up data")
    parser.add_argument("--vocab-size", type=int, default=256)
    options = parser.parse_args()
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Embedding(options.vocab_size, 32), nn.Linear(32, options.vocab_size))
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    with tempfile.TemporaryDirectory() as folder:
        loader = tokenfeed.Loader(
            tokenfeed.Corpus(options.dataset or write_pairs(folder)),
            seq_len=128,
            batch_size=8,
            packing="single",
            overflow="truncate",
            shuffle=True,
            repeat=True,
            num_batches=40,
        )
        for batch in loader:
            gain = margin(policy, batch) - margin(reference, batch)
            loss = -nn.functional.logsigmoid(0.1 * gain).mean()
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            if loader.step == 1 or loader.step % 10 == 0:
                print(f"step {loader.step:3}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
