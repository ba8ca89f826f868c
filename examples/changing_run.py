"""A run that changes as it goes. It trains a tiny model on made-up text.

The run ramps its batch size up, meets a loss spike, and finds the document behind it. It goes back
to a checkpoint without that document, takes in a new corpus, and anneals its mix towards code.

python examples/changing_run.py
"""

import copy
import random
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tokenfeed import Blend, Corpus, Loader, prepare

STEPS = 200
ANNEAL_FROM = 160
NOISY = 1249  # The document of "web" that is random.


def made_up(folder: Path, alphabet: str, count: int, noisy: int | None = None) -> Corpus:
    """Documents that run through the alphabet. Document number `noisy` is random instead."""
    draw = random.Random(0)
    texts = [(alphabet * 20)[: draw.randint(30, 90)] for _ in range(count)]
    if noisy is not None:
        texts[noisy] = "".join(draw.choices(alphabet, k=len(texts[noisy])))
    records = [{"text": text, "url": f"{folder.name}/{i}.txt"} for i, text in enumerate(texts)]
    return prepare(records, folder, tokenizer="bytes", id_key="url", workers=1)


class Run:
    """What a training script makes when it starts, or starts again from a checkpoint."""

    def __init__(self, sources: dict[str, tuple[Corpus, float]], checkpoint: Any = None) -> None:
        self.names = list(sources)
        self.model = nn.Embedding.from_pretrained(torch.zeros(256, 256), freeze=False)  # type: ignore[no-untyped-call]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.3)
        options: dict[str, Any] = dict(seq_len=64, batch_size=4, packing="dense", shuffle="blocks")
        self.loader = Loader(
            Blend(sources), fields=("input_ids", "targets", "source_ids"), **options
        )
        self.parts: list[Any] = [self.model, self.optimizer, self.loader]
        for part, state in zip(self.parts, checkpoint or (), strict=False):
            part.load_state_dict(copy.deepcopy(state))

    def checkpoint(self) -> Any:
        return copy.deepcopy([part.state_dict() for part in self.parts])

    def losses(self, batch: dict[str, Any]) -> torch.Tensor:
        """The mean loss of each row."""
        logits, targets = self.model(batch["input_ids"]), batch["targets"]
        return nn.functional.cross_entropy(logits.mT, targets, reduction="none").mean(1)

    def train(self, until: int) -> list[int]:
        """Returns the steps at which the loss spiked."""
        loader, spikes = self.loader, []
        while (step := loader.step) < until:
            # The plan is a function of the step, so it gives the same run after any resume.
            loader.set_batch_size(4 if step < 30 else 8 if step < 70 else 16)
            if step >= ANNEAL_FROM:
                loader.set_weights({"code": 0.3 + (step - ANNEAL_FROM) / 10})
            losses = self.losses(next(loader))
            self.optimizer.zero_grad()
            losses.mean().backward()  # type: ignore[no-untyped-call]
            self.optimizer.step()
            if step >= 30 and losses.max() > 2:
                spikes.append(step)
            if step % 20 == 0 or step in spikes:
                print(f"step {step:3}  loss {losses.mean():.3f}")
        return spikes


def main(folder: Path) -> None:
    web = made_up(folder / "web", string.ascii_lowercase, 3000, noisy=NOISY)
    code = made_up(folder / "code", string.digits, 400)
    sources = {"web": (web, 0.7), "code": (code, 0.3)}
    run = Run(sources)
    run.train(until=40)
    checkpoint = run.checkpoint()
    spike, *_ = run.train(until=100)

    # Find the document behind the spike, though the batch size has changed since.
    batch = run.loader.batch_at(spike)
    row = int(run.losses(batch).argmax())
    name = run.names[batch["source_ids"][row]]
    corpus, weight = sources[name]
    number = corpus.find(max(run.loader.explain(spike)[row], key=lambda piece: piece.length))
    print(f"the spike at step {spike} came from {corpus.document_id(number)}")

    # Roll back, and go on without it.
    sources[name] = (corpus.without([number]), weight)
    run = Run(sources, checkpoint)
    print("spikes without it:", run.train(until=100))

    # Add a corpus, weighted so that its first epoch ends together with web's.
    crawl = made_up(folder / "crawl", string.ascii_lowercase, 1000)
    web_left = (1 - run.loader.progress()["web"]["epochs"]) * web.num_tokens
    sources["crawl"] = (crawl, 0.7 * crawl.num_tokens / web_left)
    run = Run(sources, run.checkpoint())
    run.train(until=STEPS)

    for name, counts in run.loader.progress().items():
        print(f"{name}: {counts['epochs']:.2f} epochs, {counts['tokens']:,} tokens")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
