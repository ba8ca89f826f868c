"""Trains a tiny model in TRL, from a Loader and from a `datasets.Dataset` of the same records.

As a script it takes a folder, and leaves a JSON file for each rank.
"""

import json
import os
import sys
from pathlib import Path

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl

from support import model
from support.helpers import written
from support.tiny_models import tiny_model
from tokenfeed import Corpus, Loader
from tokenfeed.integrations.trl import DPOTrainer, SFTTrainer

EOS = 2
ROWS = 4  # In a global batch. The last one has filler, and for a rank only that.
KINDS = ["sft", "dpo", "packed dpo"]


def some_ids(key, most):
    return [30 + model.below(key, i, 20) for i in range(1 + model.below(key, 99, most))]


# Each is a prompt, a chosen and a rejected completion. The first id tells them apart.
RECORDS = {
    id: ([id, *some_ids(id, 3)], [*some_ids(id + 50, 5), EOS], [*some_ids(id + 99, 5), EOS])
    for id in range(3, 28)
}


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{i}>": i for i in range(50)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split(">", "merged_with_previous")
    special = dict(pad_token="<0>", bos_token="<1>", eos_token="<2>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def network(noise):
    """Its weights are large enough for a leak between segments to change the loss."""
    found = tiny_model("Llama", num_hidden_layers=1)
    torch.manual_seed(noise)
    for weights in found.parameters():
        weights.data += 0.1 * torch.randn_like(weights)
    return found


def logp(model, prompt, completion):
    scores = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return scores.log_softmax(-1)[range(len(completion)), completion].sum().item()


def write_data(folder):
    reference, records = network(1), RECORDS.values()
    written(folder / "sft", *((p + c, [0] * len(p) + [1] * len(c)) for p, c, _ in records))
    pairs = [
        (p + c, p + r, len(p), [logp(reference, p, side) for side in (c, r)]) for p, c, r in records
    ]
    written(folder / "dpo", *pairs)


def loader_in(folder, kind, **options):
    packing, seq_len = {"sft": ("greedy", 17), "dpo": ("single", 12)}.get(kind, ("best_fit", 36))
    usual = dict(seq_len=seq_len, packing=packing, shuffle=True, fields="transformers")
    usual["batch_size"] = ROWS // int(os.environ.get("WORLD_SIZE", 1))
    return Loader(Corpus(folder / kind[-3:]), **usual | options)


def trainer_of(folder, kind, data, trainer=None, peft_config=None, **arguments):
    usual = dict(use_cpu=True, bf16=False, activation_checkpointing=False, report_to=[])
    usual |= dict(disable_tqdm=True, logging_steps=1, save_strategy="no", num_train_epochs=2)
    usual |= dict(learning_rate=0.02, optim="sgd", max_grad_norm=0)
    models, config = [network(0), network(1)], trl.DPOConfig
    if kind == "sft":
        models, config = models[:1], trl.SFTConfig
    args = config(str(folder / "out" / kind), **usual | arguments)
    trainer = trainer or (SFTTrainer if kind == "sft" else DPOTrainer)
    others = dict(eval_dataset=data, processing_class=tokenizer(), peft_config=peft_config)
    return trainer(*models, args, None, data, **others)


def logs_of(trainer, *names):
    return [
        [log[name] for name in ("loss", *names)]
        for log in trainer.state.log_history
        if "loss" in log
    ]


def ours(folder, kind, **arguments):
    """The loss of each update and of an evaluation, and the same from a resumed run."""

    def run(checkpoint, **more):
        loader = loader_in(folder, kind)
        trainer = trainer_of(
            folder, kind, loader, gradient_accumulation_steps=2, **arguments, **more
        )
        trainer.train(checkpoint)
        return [*(loss for [loss] in logs_of(trainer)), trainer.evaluate()["eval_loss"]]

    whole = run(None, save_strategy="steps", save_steps=1)
    if dist.is_initialized():
        dist.barrier()
    return whole, run(str(folder / "out" / kind / "checkpoint-1"))


def updates_of(loader):
    """For each update of two epochs, its records' numbers."""
    for _ in range(2):
        for batch in loader:
            ids = batch.get("input_ids", batch.get("chosen_input_ids")).unique().tolist()
            yield [id - 3 for id in ids if id in RECORDS]


def stock_trainer(folder, kind, rows=2 * ROWS, **arguments):
    """Stock TRL, made to take in each update the records that the Loader has in it."""
    updates = list(updates_of(loader_in(folder, kind, batch_size=rows)))

    class Stock(trl.SFTTrainer if kind == "sft" else trl.DPOTrainer):
        def get_train_dataloader(self):
            return [self.data_collator([self.train_dataset[i] for i in each]) for each in updates]

    names = ("prompt", "completion") if kind == "sft" else ("prompt", "chosen", "rejected")
    texts = [["".join(f"<{id}>" for id in ids) for ids in each] for each in RECORDS.values()]
    data = datasets.Dataset.from_list([dict(zip(names, each, strict=False)) for each in texts])
    arguments |= dict(num_train_epochs=1, per_device_eval_batch_size=len(RECORDS))
    return trainer_of(folder, kind, data, Stock, **arguments)


def stock(folder, kind):
    (trainer := stock_trainer(folder, kind)).train()
    return [*(loss for [loss] in logs_of(trainer)), trainer.evaluate()["eval_loss"]]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    found = {kind: ours(folder, kind) for kind in KINDS}
    trainer = trainer_of(folder, "packed dpo", loader_in(folder, "packed dpo"))
    trainer.train()
    found["rewards"] = logs_of(trainer, "rewards/margins", "logps/rejected")
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
