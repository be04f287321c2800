"""Tokenizers. A query is `[BOS][Q]text` and an answer is `[A]text[EOS]`. Masks come from lengths: there is no pad."""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rlplug import Prompt, RlplugError, Tokenizer

MARKS = ("[BOS]", "[Q]", "[A]", "[EOS]")
BOS, QUERY, ANSWER, EOS = range(len(MARKS))


class Vocabulary(Tokenizer):
    """The marks, followed by the pieces of some way to cut text."""

    end_ids = frozenset({EOS})
    pieces: int

    @abstractmethod
    def cut(self, text: str) -> list[int]: ...

    @abstractmethod
    def join(self, pieces: list[int]) -> str: ...

    @property
    def size(self) -> int:
        return len(MARKS) + self.pieces

    def ids(self, text: str) -> list[int]:
        return [len(MARKS) + piece for piece in self.cut(text)]

    def encode(self, prompt: Prompt, **template_options: Any) -> list[int]:
        """A query, with the mark that opens its answer."""
        if not isinstance(prompt, str):
            raise RlplugError("model=reactive reads one query at a time, not chat messages. Use task=conversations.")
        return [BOS, QUERY, *self.ids(prompt), ANSWER]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        if not special:
            return self.join([token - len(MARKS) for token in ids if token >= len(MARKS)])
        runs = groupby(ids, lambda token: token < len(MARKS))
        return "".join("".join(MARKS[t] for t in run) if marks else self.decode(list(run)) for marks, run in runs)


class Bytes(Vocabulary):
    pieces = 256

    def cut(self, text: str) -> list[int]:
        return list(text.encode())

    def join(self, pieces: list[int]) -> str:
        return bytes(pieces).decode(errors="replace")


class Words(Vocabulary):
    def __init__(self, words: Sequence[str]) -> None:
        self.pieces, self._words = len(words), words
        self._places = {word: place for place, word in enumerate(words)}

    def cut(self, text: str) -> list[int]:
        if strange := [word for word in text.split() if word not in self._places]:
            raise RlplugError(f"The model has no word {strange[0]!r}. For any text, train with model.vocabulary=bytes.")
        return [self._places[word] for word in text.split()]

    def join(self, pieces: list[int]) -> str:
        return " ".join(self._words[piece] for piece in pieces)


class Pretrained(Vocabulary):
    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        try:
            self._inner: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise RlplugError(
                f"model.vocabulary: cannot load the tokenizer '{name}' ({type(error).__name__}: {error!s:.80}). "
                "Give bytes, recall, or a Hugging Face tokenizer's folder or hub name."
            ) from error
        self.pieces = max(self._inner.get_vocab().values()) + 1

    def cut(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False))

    def join(self, pieces: list[int]) -> str:
        return str(self._inner.decode(pieces, clean_up_tokenization_spaces=False))
