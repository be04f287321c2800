"""Separates a model's reasoning, such as a `<think>` block, from its answer. Rewards grade only the answer."""

import re
from itertools import chain

from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Prompt, Turn

REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "<thought>": "</thought>",  # EXAONE Deep
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
    "<|start_thinking|>": "<|end_thinking|>",  # Command A
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "[think]": "[/think]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "to=self<|message|>": "to=user<|message|>",  # Muse
}
"""Maps each tag that opens a reasoning block to the tag that closes it. Case is ignored."""
_OPENING_AND_CLOSING_TAGS = list(chain.from_iterable(REASONING_TAGS.items()))
_REASONING_TAG = re.compile("|".join(map(re.escape, _OPENING_AND_CLOSING_TAGS)), re.IGNORECASE | re.ASCII)
_RESTORED_TAGS = (*_OPENING_AND_CLOSING_TAGS, "<answer>", "</answer>")
PROMPT_TAIL_TOKENS = 32
"""Enough for the longest tag, even at one token for each character."""


def after_reasoning(text: str) -> str | None:
    """The text after the last reasoning block. That is all of it if there is no block, and None if one is left open."""
    end_of_reasoning, open_tag = _scan(text)
    return None if open_tag else text[end_of_reasoning:]


def opened_by_prompt(prompt: Prompt, tail: str | None, is_first_turn: bool) -> str:
    """The tag of the reasoning block that a turn starts in, or "".

    `prompt` is the task's. `tail` is the text of the turn's last `PROMPT_TAIL_TOKENS`, or None without a tokenizer.
    """
    if tail is None:
        tail = prompt if isinstance(prompt, str) else ""
    # Only the prompt's end counts. Earlier, a tag may just be an instruction to use it.
    tail = tail.rstrip().lower()
    for tag in REASONING_TAGS:
        if tail.endswith(tag):
            return tag

    # A chat prompt may also end with the start of the assistant's reply, a prefill, that leaves a block open.
    if isinstance(prompt, str) or not prompt or not is_first_turn:
        return ""
    if prompt[-1].get("role") != "assistant":
        return ""
    prefill = str(prompt[-1].get("content"))
    _, open_tag = _scan(prefill)
    return open_tag


class CompletionReader:
    """Reads a completion together with its reasoning tags. Make it in `setup`, from `runtime.tokenizer`.

    `Turn.text` is decoded without special tokens, and in many tokenizers `<think>` is one. The chat template may also
    have opened the reasoning block in the prompt. This class allows for both.
    """

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        self._tokenizer = tokenizer
        self._special_text: dict[int, str] = {}
        """A cache: for each token id met so far, its text if it is a special token, and otherwise ""."""

    def text(self, turn: Turn) -> str:
        """`turn.text`, with the reasoning and answer tags that are special tokens of this tokenizer."""
        if self._tokenizer is None:
            return turn.text
        tag_ids = set()
        other_special_ids = set()
        for token in set(turn.ids):
            if token not in self._special_text:
                with_special = self._tokenizer.decode([token], special=True)
                is_special = not self._tokenizer.decode([token])
                self._special_text[token] = with_special.lower() if is_special else ""
            special_text = self._special_text[token]
            if not special_text:
                continue
            if any(special_text in tag for tag in _RESTORED_TAGS):  # A tag may consist of several tokens.
                tag_ids.add(token)
            else:
                other_special_ids.add(token)
        # `turn.text` stands if there is no tag to restore, or if a generator has rewritten it and the ids differ.
        if not tag_ids or not self._tokenizer.decode(turn.ids).startswith(turn.text):
            return turn.text
        text = self._tokenizer.decode([token for token in turn.ids if token not in other_special_ids], special=True)
        stop_ends = [text.index(stop) + len(stop) for stop in turn.sampling.stop if stop in text]
        return text[: min(stop_ends, default=len(text))]

    def opening(self, turn: Turn) -> str:
        """The tag with which the prompt opened a reasoning block, as R1's chat template does. Otherwise ""."""
        tail = None
        if self._tokenizer is not None:
            tail = self._tokenizer.decode(turn.prompt_ids[-PROMPT_TAIL_TOKENS:], special=True)
        return opened_by_prompt(turn.task.prompt, tail, is_first_turn=turn.parent is None)

    def after_reasoning(self, turn: Turn) -> str | None:
        """The part of a completion in which to look for its answer. None if it ends within its reasoning."""
        return after_reasoning(self.opening(turn) + self.text(turn))


def _scan(text: str) -> tuple[int, str]:
    """The index at which the last reasoning block ends, and the tag of a block that is still open, or ""."""
    end_of_reasoning = 0
    open_tag = ""
    for found in _REASONING_TAG.finditer(text):
        tag = found[0].lower()
        if not open_tag and tag in REASONING_TAGS:
            open_tag = tag
        elif not open_tag or tag == REASONING_TAGS[open_tag]:  # A closing tag alone closes what the prompt opened.
            end_of_reasoning = found.end()
            open_tag = ""
    return end_of_reasoning, open_tag
