"""Tells a model's reasoning from what it says afterwards."""

import re

from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Turn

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
}
"""What opens a reasoning block, and what ends it. Case is ignored."""
_TAGS = (*REASONING_TAGS, *REASONING_TAGS.values(), "<answer>", "</answer>")
_REASONING_TAG = re.compile("|".join(re.escape(tag) for pair in REASONING_TAGS.items() for tag in pair), re.I | re.A)
_PROMPT_TAIL = 32
"""Tokens enough for the longest tag, spelled out a character at a time."""


def after_reasoning(text: str) -> str | None:
    """What follows the last reasoning block: all of a text that has none, and None if one is left open."""
    start, opening = _scan(text)
    return None if opening else text[start:]


class CompletionReader:
    """Reads turns with the tags that `Turn.text` lacks. Make it in `setup`, from `runtime.tokenizer`."""

    def __init__(self, tokenizer: Tokenizer | None = None) -> None:
        self._tokenizer = tokenizer
        self._special: dict[int, str] = {}
        """For each token met so far, its spelling if it is a special one, and otherwise empty."""

    def text(self, turn: Turn) -> str:
        """`turn.text`, with the reasoning and answer tags that are special tokens of this tokenizer."""
        if self._tokenizer is None:
            return turn.text
        for token in {token for token in turn.ids if token not in self._special}:
            spelled = self._tokenizer.decode([token], special=True)
            self._special[token] = "" if self._tokenizer.decode([token]) else spelled.lower()
        special = {token: self._special[token] for token in turn.ids if self._special[token]}
        tags = {token for token, text in special.items() if any(text in tag for tag in _TAGS)}
        # A generator may have rewritten the text, which the ids then no longer spell.
        if not tags or not self._tokenizer.decode(turn.ids).startswith(turn.text):
            return turn.text
        text = self._tokenizer.decode([x for x in turn.ids if x in tags or x not in special], special=True)
        return text[: min((text.index(x) + len(x) for x in turn.sampling.stop if x in text), default=None)]

    def opening(self, turn: Turn) -> str:
        """The tag with which the prompt has opened a reasoning block, as R1's template or a prefill does, if it has."""
        prompt = turn.task.prompt
        if self._tokenizer is not None:
            tail = self._tokenizer.decode(turn.prompt_ids[-_PROMPT_TAIL:], special=True)
        else:
            tail = prompt if isinstance(prompt, str) else ""
        # Earlier in a prompt, a tag may only be an instruction to use it.
        if ending := next((tag for tag in REASONING_TAGS if tail.rstrip().lower().endswith(tag)), None):
            return ending
        last = prompt[-1] if prompt and not isinstance(prompt, str) and turn.parent is None else {}
        return _scan(str(last.get("content")))[1] if last.get("role") == "assistant" else ""

    def after_reasoning(self, turn: Turn) -> str | None:
        """The part of a turn to find its answer in. None if it ends within its reasoning."""
        return after_reasoning(self.opening(turn) + self.text(turn))


def _scan(text: str) -> tuple[int, str]:
    """Where the last reasoning block ends, and the tag of one that is still open."""
    start, opening = 0, ""
    for found in _REASONING_TAG.finditer(text):
        tag = found[0].lower()
        if not opening and tag in REASONING_TAGS:
            opening = tag
        elif not opening or tag == REASONING_TAGS[opening]:  # An end alone closes what the prompt opened.
            start, opening = found.end(), ""
    return start, opening
