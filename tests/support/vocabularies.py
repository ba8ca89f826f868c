"""Small byte-level BPE tokenizers that work as GPT-2's and SmolLM2's do, and need no download."""

import tokenizers
import transformers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence

from support.preparing import template
from support.shards import GPT2, ROOT, SMOL

END = "<|endoftext|>"
# The licence gives English words and parts of words. The tests need these to be whole tokens too.
TEXTS = [(ROOT / "LICENSE").read_text(), " b yes", "able", "\n\n", '."', '.""', "12345", " 日本"]


def _trained(pre_tokenizer, alphabet, special_tokens):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=special_tokens, show_progress=False
    )
    backend.train_from_iterator(TEXTS, trainer)
    return backend


def _like_gpt2():
    """It has a token for every byte, and no chat template."""
    backend = _trained(ByteLevel(add_prefix_space=False), ByteLevel.alphabet(), [END])
    backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=False)
    return transformers.GPT2TokenizerFast(tokenizer_object=backend, model_max_length=1024)


def _like_smollm2():
    """It splits numbers into digits, and has a chat template, but no token for the byte 4."""
    backend = _trained(
        Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
        sorted(set(ByteLevel.alphabet()) - {chr(256 + 4)}),
        [END, "<|im_start|>", "<|im_end|>"],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        unk_token=END,
        chat_template=template("smollm2"),
    )


MAKERS = {GPT2: _like_gpt2, SMOL: _like_smollm2}
