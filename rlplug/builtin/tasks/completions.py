"""Reads the completions that rows give: one to imitate, or a chosen and a rejected one."""

import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from rlplug import Prompt, RlplugError
from rlplug.builtin.tasks.cells import as_text, decoded, holds_messages, lookup, message_text, read_prompt
from rlplug.builtin.tasks.columns import PROMPT_KEYS, Header, ends_with_assistant
from rlplug.toolkit import Row

RowType: TypeAlias = Literal["prompt", "completion", "preference"]
Messages: TypeAlias = list[dict[str, Any]]
CHAT_KEYS = ("messages", "conversations", "conversation")
COMPLETION_KEYS = ("completion", *CHAT_KEYS, "response", "output", "chosen", "solution", "answer", "text")


def completion_columns(
    header: Header, row_type: RowType, keys: dict[str, str | None], prompt_key: str | None, section: str
) -> list[str]:
    """`keys` has the options `completion_key`, `chosen_key` and `rejected_key`."""
    if row_type == "preference":
        sides = ("chosen", "rejected")
        return [header.require([keys[f"{side}_key"] or side], f"{section}.{side}_key") for side in sides]
    if key := keys["completion_key"]:
        return [header.require([key], f"{section}.completion_key")]
    if row_type == "prompt":
        return []
    prompt = header.find(prompt_key) if prompt_key else header.find(*PROMPT_KEYS)
    if prompt and holds_messages(lookup(header.rows[0].columns, prompt)) and not header.find(*COMPLETION_KEYS):
        return [prompt]
    return [header.require(COMPLETION_KEYS, f"{section}.completion_key")]


def holds_its_prompt(header: Header, key: str) -> bool:
    return key.strip().casefold() == "text" or not isinstance(_cell(header.rows[0], key), str)


def unanswered_chat(header: Header) -> str | None:
    """The column of a conversation that a pair's sides go on from, as in LLaMA-Factory's rows."""
    first, key = header.rows[0], header.find(*CHAT_KEYS)
    if key is None or not holds_messages(lookup(first.columns, key)):
        return None
    return None if ends_with_assistant(read_prompt(first, key)) else key


def read_completions(
    row: Row, keys: Sequence[str], has_prompt: bool, asked: Messages
) -> tuple[Prompt | None, list[Prompt]]:
    """Also the prompt, where the completions hold it or part of it. `asked` are the prompt column's messages."""
    sides = [_cell(row, key) for key in keys]
    if len(sides) == 2 and sides[0] == sides[1]:
        raise RlplugError(f"{row.place}: '{keys[0]}' and '{keys[1]}' are the same, so neither is better. Drop the row.")
    chats = [side for side in sides if not isinstance(side, str)]
    prompt: Prompt | None = None
    if chats and (chats[0][0]["role"] != "assistant" or not has_prompt):
        prompt, sides = _split_chats(row, keys, chats, asked)
    elif not has_prompt:
        prompt = _common_text(row, keys, *map(str, sides)) if len(sides) == 2 else ""
        sides = [side[len(prompt) :] for side in sides]
    for key, side in zip(keys, sides, strict=True):
        if not isinstance(side, str):
            _check_replies(row, key, side)
    return prompt, sides


def _common_text(row: Row, keys: Sequence[str], chosen: str, rejected: str) -> str:
    """Without its last word, which a tokenizer may join with what follows. Chinese has no spaces to find one by."""
    shared = chosen[: _shared(chosen, rejected)]
    prompt = shared.rpartition(" ")[0] or re.sub(r"(?a)\s*\w*\Z", "", shared)
    if not prompt.strip():
        raise _no_prompt(row, keys)
    return prompt


def _split_chats(row: Row, keys: Sequence[str], chats: list[Messages], asked: Messages) -> tuple[Prompt, list[Prompt]]:
    """One conversation goes on from the first completion to a user. Two go on from where they differ."""
    if len(chats) < len(keys):
        raise RlplugError(f"{row.place}: of '{keys[0]}' and '{keys[1]}', only one has messages. Write both alike.")
    earlier = _not_repeated(asked, chats[0])
    chats = [earlier + chat for chat in chats]
    roles = [message["role"] for message in chats[0]]
    if len(chats) == 2:
        start = _shared(*chats)
    else:
        first = max((roles.index("user") if "user" in roles else 0) + 1, len(earlier))
        start = next((n for n in range(first, len(roles)) if roles[n] == "assistant"), len(roles))
    if not start:
        raise _no_prompt(row, keys)
    return chats[0][:start], [chat[start:] for chat in chats]


def _not_repeated(asked: Messages, chat: Messages) -> Messages:
    """A completion may repeat its prompt's messages, or go on from them with a tool's result or a user's message."""
    if not asked or chat[0]["role"] == "system":
        return []
    before, after = ([(x["role"], message_text(x).strip()) for x in messages] for messages in (asked, chat))
    return next(asked[:n] for n in range(len(asked) + 1) if before[n:] == after[: len(asked) - n])


def _no_prompt(row: Row, keys: Sequence[str]) -> RlplugError:
    return RlplugError(
        f"{row.place}: '{keys[0]}' and '{keys[-1]}' begin differently, so they hold no prompt. Begin both with it, "
        f"or set task.prompt_key to the column that has it. The columns are: {', '.join(row.columns):.200}."
    )


def _shared(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of their common beginning."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _check_replies(row: Row, key: str, messages: Sequence[dict[str, Any]]) -> None:
    replies = [message for message in messages if message["role"] == "assistant" and message.get("weight") != 0]
    if not replies:
        raise RlplugError(f"{row.place}: '{key}' has no assistant turn to train on. Add one, or drop the row.")
    if not all(message_text(message).strip() or message.get("tool_calls") for message in replies):
        raise RlplugError(f"{row.place}: an assistant turn of '{key}' is empty. Fill it in, or drop the row.")


def _cell(row: Row, key: str) -> Prompt:
    value = lookup(row.columns, key)
    alone = decoded(value) if isinstance(value, str) and row.textual and value.startswith("{") else value
    if isinstance(alone, dict) and holds_messages([alone]):
        return read_prompt(Row(row.place, {key: [alone]}), key)
    if holds_messages(value) or isinstance(value, list):
        return read_prompt(row, key)
    if not (text := as_text(value)).strip():
        raise RlplugError(f"{row.place}: the completion '{key}' is missing or empty. Fill it in, or drop the row.")
    return text
