"""The episodes of a recorded group, each with what a list shows of it: its reward, length, stop and final answer.

A turn is one completion, and a group holds those of one task (see `interfaces/types.py`).
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rlplug.runs.migrations import was_at_fault
from rlplug.toolkit.extraction import boxed_answer, tagged_answer
from rlplug.toolkit.reasoning import PROMPT_TAIL_TOKENS, after_reasoning, opened_by_prompt
from rlplug.transcripts.tokens import Decoder

Record = dict[str, Any]
"""One turn, as a line of a rollouts file holds it, with its whole task."""
STOP_LABELS = {"end": "ended", "string": "stop string", "length": "truncated", "failed": "failed"}
PREFERENCE_SIDES = ("chosen", "rejected")


def episode_paths(parents: Sequence[int | None], numbers: Sequence[int | None]) -> list[list[int]]:
    """The indices of each episode's turns, from the turns' `parent` and `episode`. It follows `Group.episodes`."""
    if None not in numbers:
        by_number = defaultdict(list)
        for index, number in enumerate(numbers):
            by_number[number].append(index)
        return list(by_number.values())
    paths: list[list[int]] = []
    for index, parent in enumerate(parents):
        paths.append([index] if parent is None else [*paths[parent], index])
    continued = set(parents)
    return [path for path in paths if path[-1] not in continued]


def episode_return(rewards: Iterable[float | None], has_failed: bool) -> float | None:
    """The sum of the turns' rewards, or None if the episode is unscored. It follows `Group.returns`."""
    given = [reward for reward in rewards if reward is not None]
    return None if has_failed or not given else sum(given)


def written_text(text: str, unanswered: Any) -> str:
    """What the model wrote. A generator moves a last tool call to `info["unanswered"]`, where no reward reads it."""
    return unanswered if not text and isinstance(unanswered, str) else text


@dataclass(frozen=True)
class Reply:
    """A completion's text, split where rewards split it."""

    reasoning: str
    """With its tags."""
    content: str
    ends_in_reasoning: bool

    @property
    def text(self) -> str:
        return self.reasoning + self.content


def read_reply(record: Record, decoder: Decoder | None) -> Reply:
    text = written_text(record["text"], record["info"].get("unanswered"))
    prompt_tail = None
    if decoder:
        text = decoder.with_special_tokens(text, record["ids"], record["stop"])
        prompt_tail = decoder.exact(record["prompt_ids"][-PROMPT_TAIL_TOKENS:])
    open_tag = opened_by_prompt(record["task"]["prompt"], prompt_tail, is_first_turn=record["parent"] is None)
    content = after_reasoning(open_tag + text)
    if content is None:
        return Reply(text, "", ends_in_reasoning=True)
    return Reply(text.removesuffix(content), content, ends_in_reasoning=False)


@dataclass(frozen=True)
class Episode:
    name: str
    """Its number from 1, or its side in a preference pair."""
    turns: list[Record]
    group: Sequence[Record]
    """All the turns of its group."""
    decoder: Decoder | None

    @property
    def last(self) -> Record:
        return self.turns[-1]

    @property
    def reward(self) -> float | None:
        has_failed = any(turn["reward_failed"] for turn in self.turns)
        return episode_return((turn["reward"] for turn in self.turns), has_failed)

    @property
    def is_filled_in(self) -> bool:
        """Whether its reward only ranks it last, since it timed out or otherwise kept a reward from scoring."""
        return self.reward is not None and any(map(was_at_fault, self.turns))

    @property
    def is_given(self) -> bool:
        """Whether its text is from the data set."""
        return not self.last.get("sampled", True)

    @property
    def length(self) -> int:
        return sum(len(turn["ids"]) for turn in self.turns)

    @property
    def stop(self) -> str:
        if self.is_given:
            return "given"
        if not self.last["graded"] and isinstance(self.last["info"].get("failure"), str):
            return "failed"
        return STOP_LABELS[self.last["stop"]]

    @cached_property
    def reply(self) -> Reply:
        """Its last completion."""
        return read_reply(self.last, self.decoder)

    @property
    def answer(self) -> str:
        """What follows the reasoning: its `\\boxed` or `<answer>` part, or else all of it."""
        if self.missing_answer:
            return ""
        content = self.reply.content
        return boxed_answer(content) or tagged_answer(content) or content.strip()

    @property
    def missing_answer(self) -> str | None:
        """Why it has no final answer."""
        if self.reply.ends_in_reasoning:
            return "ends in its reasoning"
        if written_text(self.last["text"], self.last["info"].get("unanswered")) != self.last["text"]:
            return "ends on a tool call"
        return None if self.reply.content.strip() else "empty"

    def holds(self, turn: int) -> bool:
        return any(record["turn"] == turn for record in self.turns)


def episodes_of(group: Sequence[Record], decoder: Decoder | None) -> list[Episode]:
    paths = episode_paths([turn["parent"] for turn in group], [turn.get("episode") for turn in group])
    names = episode_names(group[0], len(paths))
    return [
        Episode(name, [group[index] for index in path], group, decoder) for name, path in zip(names, paths, strict=True)
    ]


def episode_names(first_turn: Record, count: int) -> Sequence[str]:
    is_given = not first_turn.get("sampled", True)
    if is_given and count == len(first_turn["task"].get("completions", ())) == len(PREFERENCE_SIDES):
        return PREFERENCE_SIDES
    return [str(number) for number in range(1, count + 1)]
