"""Direct preference optimisation of a tiny Llama, with many pairs packed into each row.

python examples/dpo.py
python examples/dpo.py DATASET --vocab-size 49152  # A folder of pairs from `tokenfeed prepare`.
"""

import argparse
import copy
import tempfile
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy, logsigmoid

import tokenfeed

NOT_FOR_THE_MODEL = ("labels", "pair_ids", "num_pairs", "reference_logps")


def write_pairs(folder: str) -> str:
    with tokenfeed.Writer(folder, dtype="uint8") as writer:
        for i in range(500):
            prompt = f"Here is gift {i}. ".encode()
            writer.add_pair(prompt + b"Thank you!", prompt + b"Go away.", len(prompt))
    return folder


def margins(model: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
    """For each pair, how much likelier the chosen completion is than the other, as a logarithm."""
    logits = model(**{key: batch[key] for key in batch if key not in NOT_FOR_THE_MODEL}).logits
    labels, sides = batch["labels"][:, 1:], batch["pair_ids"][:, 1:]
    has_loss = labels != -100  # False on the prompts and on padding.
    losses = cross_entropy(logits[:, :-1][has_loss], labels[has_loss], reduction="none")
    # The chosen side of pair k has the number 2k, and its rejected side 2k + 1.
    logps = torch.zeros(int(sides.max()) + 1).index_add(0, sides[has_loss], -losses)
    return logps[0::2] - logps[1::2]


def main() -> None:
    parser = argparse.ArgumentParser(description="DPO of a tiny model.")
    parser.add_argument("dataset", nargs="?", help="by default, made-up data")
    parser.add_argument("--vocab-size", type=int, default=256)
    options = parser.parse_args()
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=options.vocab_size, num_attention_heads=2, **sizes
    )
    policy = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-3)
    with tempfile.TemporaryDirectory() as folder:
        loader = tokenfeed.Loader(
            tokenfeed.Corpus(options.dataset or write_pairs(folder)),
            seq_len=256,
            batch_size=2,
            packing="best_fit",
            overflow="truncate",
            shuffle=True,
            repeat=True,
            num_batches=40,
            fields="transformers",
        )
        for batch in loader:
            gains = margins(policy, batch) - margins(reference, batch)
            # num_pairs counts the pairs of all ranks, and DDP would divide by the world size.
            loss = -logsigmoid(0.1 * gains).sum() / batch["num_pairs"] * loader.world_size
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            if loader.step == 1 or loader.step % 10 == 0:
                print(f"step {loader.step:3}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
