"""Answers one episode's requests with sampled turns, whichever API they came through.

A request that continues an earlier call keeps that call's own token ids, so that nothing sampled is tokenised again.
"""

import asyncio
import json
from bisect import bisect_left
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rlplug import Episode, Message, Request, RlplugError, Sampling, Stop, Tokenizer, Turn
from rlplug.toolkit import ToolChat, read_tools
from rlplug_agents.chat import ChatRequest, EpisodeError, Json, Reply, read_functions

_NEW_MESSAGE = {"add_generation_prompt": True, "continue_final_message": False}
"""The chat template's options to begin another message after one of the assistant's."""


@dataclass(frozen=True)
class _Answered:
    """A turn, with the conversation that the agent has once it has added the turn's message."""

    turn: Turn
    messages: list[Message]
    keys: list[str]
    """The tools as JSON, and then each message's `_comparison_key`."""
    response: list[Message]
    """The messages between the turn's parent and the turn."""


@dataclass
class EpisodeConversations:
    """All the calls of one episode, which may branch or start afresh."""

    episode: Episode
    tool_chat: ToolChat
    sampling: Sampling
    max_turns: int
    _answered: dict[Turn, _Answered] = field(default_factory=dict)
    _turns_requested: int = 0

    @property
    def tokenizer(self) -> Tokenizer:
        return self.tool_chat.tokenizer

    @property
    def _rows_tools(self) -> list[Json]:
        return read_tools(self.episode.task.template_options({}).get("tools"))

    def count_tokens(self, chat: ChatRequest) -> int:
        """The length of the prompt that the request would get."""
        chat = self._with_the_rows_schemas(chat)
        return len(self._prompt_ids(chat, self._find_parent(chat)))

    async def answer(self, chat: ChatRequest) -> list[Reply]:
        """A reply for each of the request's choices."""
        if self._turns_requested + chat.choices > self.max_turns:
            raise EpisodeError(f"The episode has had its {self.max_turns} turns (generator.max_turns).", "max_turns")
        chat = self._with_the_rows_schemas(chat)
        if not self._turns_requested:
            self._require_the_rows_tools(chat)
        parent = self._find_parent(chat)
        request = self._request(chat, parent)
        self._turns_requested += chat.choices
        turns = await asyncio.gather(*(self.episode.sample(request) for _ in range(chat.choices)))
        if any(turn.stop is Stop.FAILED for turn in turns):  # The core drops the whole group.
            raise EpisodeError("The sampler gave no completion.", "sampler_failed")
        replies = [self._reply(turn, chat) for turn in turns]
        for reply in replies:
            self._record(reply, chat, parent)
        return replies

    def end(self) -> None:
        """Stores in each turn's `info["response"]` the messages that followed it, for a judge to read.

        A turn with several children has had several responses. It keeps the one on the path to the episode's last turn,
        and a child that got another has it as `info["preceded_by"]`.
        """
        if not self.episode.turns:
            return
        for turn in [*self.episode.turns, *self.episode.turns[-1].path()]:
            if turn.parent and turn in self._answered:
                turn.parent.info["response"] = self._answered[turn].response
        for turn, answered in self._answered.items():
            if turn.parent and answered.response != turn.parent.info.get("response"):
                turn.info["preceded_by"] = answered.response

    def _with_the_rows_schemas(self, chat: ChatRequest) -> ChatRequest:
        """Spells each of the row's tools as the row does, so that it has the same prompt here as in SFT."""
        rows_own = {_schema_key(tool): tool for tool in self._rows_tools}
        return replace(chat, tools=[rows_own.get(_schema_key(tool), tool) for tool in chat.tools])

    def _require_the_rows_tools(self, chat: ChatRequest) -> None:
        """Only the agent can run a tool, so a row's tools reach the model through its first request or not at all."""
        names = [tool["function"]["name"] for tool in chat.tools]
        for tool in self._rows_tools:
            if tool not in chat.tools:
                name = tool["function"]["name"]
                problem = "has another schema for" if name in names else "does not offer"
                raise RlplugError(
                    f"it {problem} the row's tool {name}. Send task.tools in the first request, or if the agent has "
                    "its own, add the column of tools to task.ignore_columns."
                )

    def _find_parent(self, chat: ChatRequest) -> _Answered | None:
        """The deepest turn whose conversation begins the request's."""
        keys = _keys(chat.tools, chat.messages)
        candidates = []
        for answered in self._answered.values():
            if keys[: len(answered.keys)] == answered.keys and not _edits_reasoning(chat.messages, answered.messages):
                candidates.append(answered)

        def preference(answered: _Answered) -> tuple[int, bool, bool, int]:
            # Turns may read the same and differ in their ids. The seed breaks ties, whichever call finished first.
            sent = chat.messages[len(answered.messages) - 1]
            has_its_calls = _call_ids(sent) == _call_ids(answered.messages[-1])
            return len(answered.messages), answered.turn is chat.previous, has_its_calls, answered.turn.seed

        return max(candidates, key=preference, default=None)

    def _request(self, chat: ChatRequest, parent: _Answered | None) -> Request:
        max_new_tokens = min(chat.max_tokens or self.sampling.max_new_tokens, self.sampling.max_new_tokens)
        sampling = replace(self.sampling, max_new_tokens=max_new_tokens, stop=(*self.sampling.stop, *chat.stop))
        ids = self._prompt_ids(chat, parent)
        limit = self.tokenizer.context_length
        if limit and len(ids) + max_new_tokens > limit:
            raise EpisodeError(
                f"This model's maximum context length is {limit} tokens. The messages have {len(ids)}, and the "
                f"completion may have {max_new_tokens}.",
                "context_length_exceeded",
            )
        return Request(self.episode.task, ids, sampling, parent.turn if parent else None)

    def _prompt_ids(self, chat: ChatRequest, parent: _Answered | None) -> list[int]:
        """Without a parent, all the messages are tokenised afresh, as prompt."""
        options = self._template_options()
        if options | chat.chat_template_kwargs != options:
            raise RlplugError(
                f"chat_template_kwargs={chat.chat_template_kwargs!r:.80} differ from the run's. "
                "Set them as task.chat_template_kwargs."
            )
        has_prefill = self._has_prefill(chat, parent)
        if chat.messages[-1]["role"] == "assistant" and not has_prefill:
            options |= _NEW_MESSAGE
        tool_chat = replace(self.tool_chat, options=options)
        known = len(parent.messages) if parent else 0
        new_messages = chat.messages[known:]
        if parent and has_prefill and not new_messages:  # The agent asks for the rest of an unfinished completion.
            return parent.turn.prompt_ids + parent.turn.ids

        def encode(messages: list[Message]) -> list[int]:
            if parent is None:
                return tool_chat.encode(messages, chat.tools)
            return tool_chat.encode_after(parent.turn, chat.messages[: known - 1], messages, chat.tools)

        try:
            return encode(new_messages)
        except RlplugError as refusal:
            if not self._answered:
                raise
            # If the template refuses this too, the agent is the cause, and the run stops.
            encode(_as_any_model_writes(new_messages))
            raise EpisodeError(
                f"What the model wrote cannot go into a prompt. {refusal}", "invalid_prompt"
            ) from refusal

    def _template_options(self) -> Json:
        return self.tool_chat.options | self.episode.task.chat_template_kwargs

    def _has_prefill(self, chat: ChatRequest, parent: _Answered | None) -> bool:
        """Whether the completion continues the last message: the assistant's, unless the model itself has ended it."""
        last = chat.messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last:
            return False
        if parent is not None and len(parent.messages) == len(chat.messages):
            return parent.turn.stop is not Stop.END
        key = _comparison_key(last)
        return not any(answered.keys[-1] == key for answered in self._answered.values())

    def _reply(self, turn: Turn, chat: ChatRequest) -> Reply:
        calls_allowed = bool(chat.tools) and chat.most_calls != 0
        tool_chat = replace(self.tool_chat, options=self._template_options())
        message = tool_chat.read(turn, chat.tools, calls_allowed, history=chat.messages)
        if chat.most_calls is not None and len(message.get("tool_calls", [])) > chat.most_calls:
            message = tool_chat.read(turn, chat.tools, calls_allowed=False, history=chat.messages)
        if chat.tools:  # For the viewer, which does not know the family's form.
            turn.info["tool_calls"] = [asdict(call) for call in tool_chat.parse(turn, chat.tools).calls]
        for index, call in enumerate(message.get("tool_calls", [])):
            call["id"] = f"{(turn.seed + index) % 16**9:09x}"  # Some templates insist on an id of nine characters.
        stop_text = self._stop_text(turn)
        if stop_text is not None:
            message["content"] = message["content"].partition(stop_text)[0]

        reasoning_tokens = self._tokens_up_to(message.get("reasoning_content", ""), turn)
        if turn.truncated:
            return Reply(turn, message, "length", None, reasoning_tokens)
        if "tool_calls" in message:
            return Reply(turn, message, "tool_calls", None, reasoning_tokens)
        if stop_text in chat.stop:
            return Reply(turn, message, "stop", stop_text, reasoning_tokens)
        return Reply(turn, message, "end", None, reasoning_tokens)

    def _stop_text(self, turn: Turn) -> str | None:
        """The stop string at which the turn ended, if it did. Its last token may complete several."""
        text = self.tokenizer.decode(turn.ids, special=True)
        found = [stop for stop in turn.sampling.stop if stop in text]
        return min(found, key=text.index, default=None)

    def _tokens_up_to(self, text: str, turn: Turn) -> int:
        """How many of the turn's tokens it takes to reach the end of `text`."""
        counts = range(len(turn.ids))
        return bisect_left(
            counts, True, key=lambda count: text in self.tokenizer.decode(turn.ids[:count], special=True)
        )

    def _record(self, reply: Reply, chat: ChatRequest, parent: _Answered | None) -> None:
        history = chat.messages
        message = reply.message.copy()
        if self._has_prefill(chat, parent):  # The agent will send the two back as one message.
            history = chat.messages[:-1]
            message["content"] = chat.messages[-1]["content"] + message["content"]
        messages = [*history, message]
        response = history[len(parent.messages) :] if parent else []
        if parent is None:
            _note_what_the_model_saw(reply.turn, chat)
        self._answered[reply.turn] = _Answered(reply.turn, messages, _keys(chat.tools, messages), response)


def _note_what_the_model_saw(root: Turn, chat: ChatRequest) -> None:
    """Stores the messages and the tools in `info`, for a judge to read, unless they are just the task's."""
    prompt = root.task.prompt
    if chat.messages != ([Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt):
        root.info["prompt"] = chat.messages
    if chat.tools != root.task.tools:
        root.info["tools"] = chat.tools


def _as_any_model_writes(messages: list[Message]) -> list[Message]:
    """The messages without what a completion can make odd: each has a plain text, or one call with one result."""
    plain: list[Message] = []
    for message in messages:
        if plain and plain[-1]["role"] == message["role"] == "tool":
            continue
        copy = message.copy()
        copy.pop("reasoning_content", None)
        copy["content"] = "" if "tool_calls" in message else "x"
        if "tool_calls" in message:
            call = message["tool_calls"][0].copy()
            call["function"] = {"name": "x", "arguments": {"x": "x"}}
            copy["tool_calls"] = [call]
        plain.append(copy)
    return plain


def _schema_key(tool: Json) -> str:
    """Equal for schemas that say the same, in whichever API's spelling."""
    (schema,) = read_functions([tool], kinds=["function"])
    return _as_key({name: value for name, value in schema["function"].items() if value})


def _keys(tools: list[Json], messages: list[Message]) -> list[str]:
    return [_as_key(tools), *map(_comparison_key, messages)]


def _comparison_key(message: Message) -> str:
    """Equal for messages that say the same. Agents may strip a completion, drop its reasoning, and rename its calls."""
    if message["role"] != "assistant":
        return _as_key([message["role"], message["content"], message.get("name")])
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return _as_key([message["role"], message["content"].strip(), calls])


def _as_key(value: Any) -> str:
    """A lone surrogate in a call's arguments is replaced, as it is when the call comes back in a request."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False).encode(errors="replace").decode()


def _edits_reasoning(sent: list[Message], known: list[Message]) -> bool:
    """Whether the agent has sent other reasoning than the model wrote. Then that is what the model must see."""
    for sent_message, known_message in zip(sent, known, strict=False):
        reasoning = sent_message.get("reasoning_content", "").strip()
        if (
            reasoning
            and "reasoning_content" in known_message
            and reasoning != known_message["reasoning_content"].strip()
        ):
            return True
    return False


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", [])]
