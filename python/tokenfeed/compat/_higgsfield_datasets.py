"""higgsfield's datasets."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.data import Dataset

from tokenfeed._base import check
from tokenfeed._settings.fields import IGNORE
from tokenfeed.compat._feeding import is_from_transformers

Example: TypeAlias = tuple[list[int], list[int]]  # (ids, labels), truncated but not padded.
Chat: TypeAlias = Sequence[Mapping[str, Any]]


class CompletionDataset(Dataset[Mapping[str, str]]):
    """A base for datasets whose items have the strings `prompt` and `completion`."""


class LMDataset(Dataset[str]):
    """A base for datasets whose items are strings."""


def chat_to_prompt(chat: Chat) -> str:
    turns = "\n".join(f"###{message['role'].upper()}: {message['content']}" for message in chat)
    return f"{turns}\n###ASSISTANT: "


class ChatCompletionDataset(CompletionDataset):
    """An item for each assistant message that comes after a user's."""

    def __init__(
        self, chats: Sequence[Chat], chat_to_prompt: Callable[[Chat], str] = chat_to_prompt
    ) -> None:
        self.chats = chats
        self.chat_to_prompt = chat_to_prompt
        self.items: list[tuple[Chat, str]] = []
        for chat in chats:
            kept = [m for m in chat if m["role"] in ("system", "user", "assistant")]
            roles = [message["role"] for message in kept]
            asked = roles.index("user") if "user" in roles else len(roles)
            replies = (i for i in range(asked, len(roles)) if roles[i] == "assistant")
            self.items += [(kept[:i], kept[i]["content"]) for i in replies]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, idx: int) -> dict[str, str]:
        before, reply = self.items[idx]
        return {"prompt": self.chat_to_prompt(before), "completion": reply}


class Tokenised(Dataset[dict[str, torch.Tensor]]):
    def __init__(self, dataset: Any, tokenizer: Any, max_sequence_length: int) -> None:
        self.dataset = dataset
        self.tokenizer = tokenizer
        self.max_sequence_length = check.integer(
            "max_sequence_length", max_sequence_length, 1, check.MAX_SEQ_LEN
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, idx: int) -> dict[str, torch.Tensor]:
        return self._padded(*self._examples([self._fetch(idx)])[0])

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        """Several items at once. torch's DataLoader calls this with the indices of a batch."""
        if self._is_customised:
            return [self[i] for i in indices]
        return [
            self._padded(*example) for example in self._examples(list(map(self._fetch, indices)))
        ]

    @property
    def _is_customised(self) -> bool:
        return type(self).__getitem__ is not Tokenised.__getitem__

    def _fetch(self, idx: int) -> Any:
        """The item's text. It stays valid even if the dataset reuses one dict or list for all."""
        return self.dataset[idx]

    def _examples(self, items: list[Any]) -> list[Example]:
        raise NotImplementedError

    def _padded(self, ids: list[int], labels: list[int]) -> dict[str, torch.Tensor]:
        room = self.max_sequence_length - len(ids)
        return {
            "input_ids": torch.tensor(ids + [0] * room, dtype=torch.int64),
            "labels": torch.tensor(labels + [IGNORE] * room, dtype=torch.int64),
            "attention_mask": torch.tensor([1] * len(ids) + [0] * room, dtype=torch.float32),
        }

    def _encode(self, texts: list[str], **options: bool) -> list[list[int]]:
        if texts and is_from_transformers(getattr(type(self.tokenizer), "encode", None)):
            call = functools.partial(self.tokenizer, return_attention_mask=False, verbose=False)
            return list(call(texts, **options)["input_ids"])
        return [list(self.tokenizer.encode(text, **options)) for text in texts]


class TorchLMDataset(Tokenised):
    """Each item is a string, which is encoded without special tokens."""

    def _examples(self, items: list[Any]) -> list[Example]:
        cut = (
            ids[: self.max_sequence_length] for ids in self._encode(items, add_special_tokens=False)
        )
        return [(ids, ids) for ids in cut]


class TorchMultiTurnDataset(Tokenised):
    """Each item is a list of turns with `prompt` and `completion`; only completions have labels."""

    def _fetch(self, idx: int) -> Any:
        return [(turn["prompt"], turn["completion"]) for turn in self.dataset[idx]]

    def _examples(self, items: list[Any]) -> list[Example]:
        turns = (turn for item in items for turn in item)
        texts = [text for prompt, completion in turns for text in (prompt, prompt + completion)]
        encoded = iter(self._encode(texts))
        examples = []
        for item in items:
            ids, labels = [], []
            for _ in item:
                prompt, whole = next(encoded), [*next(encoded), self.tokenizer.eos_token_id]
                # Mask the tokens that `whole` shares with `prompt`. A token that spans the end of
                # the prompt and the start of the completion is not shared, so it keeps its label.
                masked = min(len(prompt), len(whole) - 1)
                if whole[:masked] != prompt[:masked]:
                    masked = next(i for i in range(masked) if whole[i] != prompt[i])
                ids += whole
                labels += [IGNORE] * masked + whole[masked:]
            examples.append(self._cut(ids, labels))
        return examples

    def _cut(self, ids: list[int], labels: list[int]) -> Example:
        """Truncates on the right. If that would leave no label, the prompt's start is cut too."""
        length = self.max_sequence_length
        masked = next((i for i, label in enumerate(labels) if label != IGNORE), 0)
        if masked >= length > 1:
            warnings.warn(
                f"a prompt leaves no room for its completion in max_sequence_length={length}, so "
                "the start of such prompts is cut off.",
                stacklevel=1,
            )
            kept = int(ids[0] == getattr(self.tokenizer, "bos_token_id", None))
            excess = masked + min(len(ids) - masked, length // 2) - length
            ids, labels = ids[:kept] + ids[kept + excess :], labels[excess:]
        return ids[:length], labels[:length]


class TorchCompletionDataset(TorchMultiTurnDataset):
    """Each item has a `prompt` and a `completion`; only the completion has labels."""

    def _fetch(self, idx: int) -> Any:
        item = self.dataset[idx]
        return [(item["prompt"], item["completion"])]
