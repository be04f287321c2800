"""Recorded groups, in the shape in which a page shows them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.types import Group, Task
from rlplug.runs.records import read_records, recorded_turn
from rlplug.toolkit.tool_calls import MalformedCall, ToolCall, read_calls
from rlplug.viewer.library import Shown
from rlplug.viewer.tokens import pieces

Record = dict[str, Any]
COLOURS = ("logprob", "advantage")
STOPS = {"end": "ended", "string": "stop string", "length": "truncated", "failed": "failed"}


def recorded_groups(shown: Shown, split: str, step: int) -> Iterator[list[Record]]:
    if file := shown.files(split).get(step):
        yield from (list(own) for _, own in groupby(read_records(file, shown.tasks), key=lambda x: x["group"]))


def recorded_group(shown: Shown, split: str, step: int, number: int) -> list[Record]:
    for records in recorded_groups(shown, split, step):
        if records[0]["group"] == number:
            return records
    raise RlplugError(f"Step {step} has no group {number}.")


def written(record: Record) -> str:
    """What the model wrote. A turn that ends its episode on a tool call keeps that in `info`, away from rewards."""
    return str(record["info"].get("unanswered") or record["text"])


def returns(records: Sequence[Record]) -> list[float | None]:
    """Of each episode. None is unscored."""
    group = Group(Task(**records[0]["task"]), [])
    for record in records:
        group.turns.append(turn := recorded_turn(record, group))
        turn.reward, turn.reward_failed = record["reward"], record.get("reward_failed", False)
    return [None if math.isnan(value) else value for value in group.returns().tolist()]


@dataclass(frozen=True)
class Token:
    text: str
    value: float
    shade: float
    """From -1 to 1."""


@dataclass
class Node:
    record: Record
    tokens: list[Token]
    """Empty unless it is coloured."""
    context: str | None
    """What the model saw before the turn, beyond its parent. It needs the tokenizer."""
    children: list["Node"] = field(default_factory=list)

    @property
    def calls(self) -> list[ToolCall | MalformedCall]:
        """As the tools' generator reads them. A chat template may have opened the reasoning in the prompt."""
        text = written(self.record)
        before, closing, _ = text.partition("</think>")
        is_open = (self.context or "").rstrip().endswith("<think>") or bool(closing and "<think>" not in before)
        return read_calls("<think>" * is_open + text)

    def chain(self) -> list["Node"]:
        """Itself, and the turns after it until they branch."""
        nodes = [self]
        while len(nodes[-1].children) == 1:
            nodes.append(nodes[-1].children[0])
        return nodes


def forest(records: Sequence[Record], tokenizer: Any, colour: str | None) -> list[Node]:
    """The roots."""
    largest = max((abs(x) for record in records for x in _per_token(record, "advantage")), default=0) or 1
    nodes = []
    for record in records:
        values = _per_token(record, colour) if colour else []
        shades = [math.exp(min(x, 0)) - 1 if colour == "logprob" else x / largest for x in values]
        tokens = list(map(Token, pieces(record["ids"], tokenizer), values, shades)) if values else []
        parent = None if record["parent"] is None else records[record["parent"]]
        nodes.append(node := Node(record, tokens, tokenizer and tokenizer.decode(_new_ids(record, parent), False)))
        if parent:
            nodes[record["parent"]].children.append(node)
    return [node for node in nodes if node.record["parent"] is None]


def _per_token(record: Record, colour: str) -> list[float]:
    values = record["sampler_logprobs" if colour == "logprob" else "advantage"]
    return values if isinstance(values, list) else [] if values is None else [values] * len(record["ids"])


def _new_ids(record: Record, parent: Record | None) -> list[int]:
    seen, ids = parent["prompt_ids"] + parent["ids"] if parent else [], list(record["prompt_ids"])
    return ids[len(seen) :] if ids[: len(seen)] == seen else ids
