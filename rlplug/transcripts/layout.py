"""Lays out an episode for every page: its messages and completions in order, each marked as what it is.

A generator records the conversation in each turn's `info`. `prompt` is the whole prompt where that is not the task's,
`response` has the messages after the turn, and `preceded_by` those before it where neither of the others does.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from rlplug.interfaces.replies import ToolCall
from rlplug.runs.migrations import was_at_fault
from rlplug.toolkit.image_tags import texts_between_images
from rlplug.toolkit.tool_calls import read_calls
from rlplug.transcripts.episodes import STOP_LABELS, Episode, Record, Reply, read_reply, written_text

Messages = list[dict[str, Any]]
_OUTCOME_MARKS = {"ok": "", "malformed": "not run", "error": "failed", "timeout": "timed out"}


@dataclass(frozen=True)
class Call:
    name: str | None
    """None if the call is malformed."""
    arguments: Any
    """Or what is wrong with it."""
    mark: str = ""
    """What became of it, unless it was answered."""


@dataclass(frozen=True)
class Message:
    """What the model was given."""

    kind: ClassVar[str] = "message"
    role: str
    text: Any
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    is_unseen: bool = False
    """Whether the episode ended before the model could read it."""


@dataclass(frozen=True)
class Tools:
    """The schemas that a prompt offers."""

    kind: ClassVar[str] = "tools"
    schemas: list[dict[str, Any]]


@dataclass(frozen=True)
class Remark:
    """Says where an episode is not one conversation from top to bottom."""

    kind: ClassVar[str] = "remark"
    text: str


@dataclass(frozen=True)
class Completion:
    """What the model wrote in one turn."""

    kind: ClassVar[str] = "completion"
    record: Record
    number: int
    """Its place in the episode, from 1."""
    reply: Reply
    calls: list[Call]
    notes: dict[str, Any]
    """The rest of `Turn.info`."""
    exact_input: str | None
    """The part of its prompt that its parent's prompt and completion do not cover. None without a tokenizer."""

    @property
    def stop(self) -> str:
        return STOP_LABELS[self.record["stop"]] if self.record.get("sampled", True) else "given"

    @property
    def is_filled_in(self) -> bool:
        return self.record["reward"] is not None and was_at_fault(self.record)


Block = Message | Tools | Remark | Completion


def lay_out(episode: Episode) -> list[Block]:
    """Each branch follows its parent, with the messages that led to it."""
    blocks: list[Block] = []
    numbers: dict[int, int] = {}
    previous = None
    continued = {turn["parent"] for turn in episode.group}
    for turn in _depth_first(episode.turns):
        parent = turn["parent"]
        if numbers and parent is None:
            blocks.append(Remark("A new conversation begins."))
        elif parent is not None and not _extends_its_parent(turn, episode):
            blocks.append(Remark("The next turn has a prompt of its own."))
        elif parent != previous and parent in numbers:
            blocks.append(Remark(f"Another branch goes on from turn {numbers[parent]}."))
        numbers[turn["turn"]] = len(numbers) + 1
        previous = turn["turn"]

        exact_input = _exact_input(turn, episode)
        blocks += _input(turn, episode, exact_input)
        reply = read_reply(turn, episode.decoder)
        is_continued = turn["turn"] in continued
        calls = _calls(turn, reply, is_continued)
        blocks.append(Completion(turn, len(numbers), reply, calls, _notes(turn), exact_input))
        if not is_continued:
            blocks += [_message(each, is_unseen=True) for each in _messages(turn["info"].get("response")) or []]
    return blocks


def opening(turn: Record) -> list[Message]:
    """The prompt of an episode's first turn, or else its task's."""
    return [_message(each) for each in _prompt(turn["info"].get("prompt")) or _prompt(turn["task"]["prompt"]) or []]


def _depth_first(turns: list[Record]) -> Iterator[Record]:
    own = {turn["turn"] for turn in turns}
    children = defaultdict(list)
    for turn in turns:
        children[turn["parent"] if turn["parent"] in own else None].append(turn)
    stack = children[None][::-1]
    while stack:
        turn = stack.pop()
        yield turn
        stack += children[turn["turn"]][::-1]


def _history(turn: Record, episode: Episode) -> list[int]:
    parent = episode.group[turn["parent"]]
    return [*parent["prompt_ids"], *parent["ids"]]


def _extends_its_parent(turn: Record, episode: Episode) -> bool:
    history = _history(turn, episode)
    return bool(turn["prompt_ids"][: len(history)] == history)


def _exact_input(turn: Record, episode: Episode) -> str | None:
    if episode.decoder is None:
        return None
    if turn["parent"] is not None and _extends_its_parent(turn, episode):
        return episode.decoder.exact(turn["prompt_ids"][len(_history(turn, episode)) :])
    return episode.decoder.exact(turn["prompt_ids"])


def _input(turn: Record, episode: Episode, exact_input: str | None) -> list[Block]:
    """The messages before a turn. Where the run has not recorded them, the decoded tokens stand in."""
    blocks: list[Block] = []
    tools = _objects(turn["info"].get("tools")) or turn["task"].get("tools")
    if turn["parent"] is None and tools:
        blocks.append(Tools(tools))
    messages = _recorded_input(turn, episode, exact_input)
    if messages is not None:
        blocks += map(_message, messages)
    elif exact_input:
        blocks.append(Message("input, decoded from its tokens", exact_input))
    elif turn["prompt_ids"] and exact_input is None:
        blocks.append(Remark("This input is recorded only as tokens. To read it, start the viewer with --tokenizer."))
    return blocks


def _recorded_input(turn: Record, episode: Episode, exact_input: str | None) -> Messages | None:
    for own in (_messages(turn["info"].get("preceded_by")), _prompt(turn["info"].get("prompt"))):
        if own is not None:
            return own
    context = _given_context(turn, episode)
    if turn["parent"] is None:
        prompt = _prompt(turn["task"]["prompt"])
        if not prompt and not context:
            return None
        is_other = prompt and exact_input and not _is_within(prompt[-1], exact_input)
        return None if is_other else [*(prompt or []), *(context or [])]
    if context is not None:
        return context
    parent = episode.group[turn["parent"]]
    has_its_own = turn["prompt_ids"] != _responded_child(parent, episode)["prompt_ids"]
    # A run that records `preceded_by` leaves it out only where the parent's response holds.
    if has_its_own and not any("preceded_by" in each["info"] for each in episode.turns):
        return None
    return _messages(parent["info"].get("response"))


def _is_within(message: dict[str, Any], exact_input: str) -> bool:
    """Whether the model's input holds a message's text. A generator may have written another prompt than the task's."""
    texts = texts_between_images(str(message.get("content") or ""))
    return all(text.strip() in exact_input for text in texts)


def _responded_child(parent: Record, episode: Episode) -> Record:
    """The child that got the parent's `response`: that on the path to the episode's last turn, or else the last."""
    turn = episode.last
    while turn["parent"] is not None:
        if turn["parent"] == parent["turn"]:
            return turn
        turn = episode.group[turn["parent"]]
    return [each for each in episode.turns if each["parent"] == parent["turn"]][-1]


def _given_context(turn: Record, episode: Episode) -> Messages | None:
    """For a turn from the data set: the messages of its conversation since the trained one before it."""
    completions = turn["task"].get("completions")
    if not episode.is_given or not completions:
        return None
    conversation = _messages(completions[-1] if episode.name == "rejected" else completions[0]) or []
    contexts: list[Messages] = [[]]
    for message in conversation:
        if message["role"] == "assistant" and message.get("loss") is not False:
            contexts.append([])
        else:
            contexts[-1].append(message)
    if len(contexts) - 1 != len(episode.turns):
        return None
    return contexts[episode.turns.index(turn)]


def _calls(turn: Record, reply: Reply, is_continued: bool) -> list[Call]:
    """The calls that the generator recorded, or else those between `<tool_call>` tags after the reasoning."""
    info = turn["info"]
    response = _messages(info.get("response"))
    calls = _objects(info.get("tool_calls"))
    if calls is None:
        is_read = response is not None or "unanswered" in info
        # A call that no generator has read may be right in another family's form, so it is not called malformed.
        calls = [vars(call) for call in read_calls(reply.content) if is_read or isinstance(call, ToolCall)]
        results = len(calls) if response or is_continued else 0
    else:
        results = sum(message["role"] == "tool" for message in response or [])

    outcomes = info.get("tool_outcomes")
    outcomes = outcomes if isinstance(outcomes, list) else []
    shown = []
    for index, call in enumerate(calls):
        if index < len(outcomes):
            mark = _OUTCOME_MARKS.get(str(outcomes[index]), "")
        elif index < results or not turn.get("sampled", True):
            mark = ""
        elif response is not None and (outcomes or "unanswered" in info):  # It was over `max_calls` or `max_turns`.
            mark = "not run"
        else:
            mark = "got no result"
        shown.append(Call(call.get("name"), call.get("problem", call.get("arguments")), mark))
    return shown


def _notes(turn: Record) -> dict[str, Any]:
    """A key that does not have its usual form is some reward's note, and no part of the conversation."""
    info = turn["info"]
    is_shown = {
        "prompt": _prompt(info.get("prompt")) is not None,
        "response": _messages(info.get("response")) is not None,
        "preceded_by": _messages(info.get("preceded_by")) is not None,
        "tools": _objects(info.get("tools")) is not None,
        "tool_calls": _objects(info.get("tool_calls")) is not None,
        "tool_outcomes": isinstance(info.get("tool_outcomes"), list),
        "unanswered": written_text(turn["text"], info.get("unanswered")) != turn["text"],
    }
    return {name: value for name, value in info.items() if not is_shown.get(name)}


def _message(message: dict[str, Any], is_unseen: bool = False) -> Message:
    role = f"{message['role']} ({message['name']})" if message.get("name") else str(message["role"])
    functions = [call.get("function", call) for call in _objects(message.get("tool_calls")) or []]
    calls = tuple(Call(function.get("name"), function.get("arguments") or {}) for function in functions)
    return Message(role, message.get("content") or "", message.get("reasoning_content") or "", calls, is_unseen)


def _prompt(value: Any) -> Messages | None:
    if isinstance(value, str):
        return [{"role": "prompt", "content": value}] if value else None
    return _messages(value)


def _messages(value: Any) -> Messages | None:
    objects = _objects(value)
    return objects if objects is not None and all("role" in each for each in objects) else None


def _objects(value: Any) -> list[dict[str, Any]] | None:
    return value if isinstance(value, list) and all(isinstance(each, dict) for each in value) else None
