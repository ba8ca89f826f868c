"""Fine-tunes a tiny Llama with transformers' Trainer, on packed rows with loss on the answers.

python examples/sft.py
python examples/sft.py DATASET --vocab-size 49152  # A folder from `tokenfeed prepare`.
"""

import argparse
import tempfile

import transformers

import tokenfeed
from tokenfeed.integrations.transformers import Trainer


def write_questions(folder: str) -> str:
    with tokenfeed.Writer(folder, dtype="uint8") as writer:
        for i in range(2000):
            question, answer = f"Is {i} even? ".encode(), b"No.\n" if i % 2 else b"Yes.\n"
            writer.add(question + answer, [0] * len(question) + [1] * len(answer))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a tiny Llama.")
    parser.add_argument("dataset", nargs="?", help="by default, made-up data")
    parser.add_argument("--vocab-size", type=int, default=256)
    options = parser.parse_args()
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=options.vocab_size, num_attention_heads=2, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        corpus = tokenfeed.Corpus(options.dataset or write_questions(f"{folder}/data"))
        train, validation = (
            tokenfeed.Loader(
                part,
                seq_len=128,
                batch_size=8,
                packing="best_fit",
                shuffle=True,
                fields="transformers",
            )
            for part in corpus.split(95, 5, seed=0)
        )
        trainer = Trainer(
            transformers.AutoModelForCausalLM.from_config(config),  # type: ignore[no-untyped-call]
            transformers.TrainingArguments(folder, num_train_epochs=1, learning_rate=1e-2),
            train_dataset=train,
            eval_dataset=validation,
        )
        print(f"step   0  loss {trainer.evaluate()['eval_loss']:.3f}")
        trainer.train()  # With resume_from_checkpoint=True, it continues at the next batch.
        print(f"step {trainer.state.global_step:3}  loss {trainer.evaluate()['eval_loss']:.3f}")


if __name__ == "__main__":
    main()
