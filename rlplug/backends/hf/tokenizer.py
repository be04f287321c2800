"""The `Tokenizer` of a Hugging Face model, which sampling and training share on either back end.

It wraps transformers' tokenizer, and turns into token ids the texts that these files write:

    chat_template.py   a prompt, with a check that no part of it is lost
    given_text.py      the turns of supervised data
    continuation.py    what comes between a sampled turn and the next

`turn_format.py` learns from the template how a turn ends and how it calls tools, and `reply_parser.py` reads turns.
`control_tokens.py` keeps the tokens that a message spells out as text, which is called *quoting* them.
`image_processor.py` gives the tokens of an image.
"""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from rlplug.backends.hf.chat_template import ChatTemplate
from rlplug.backends.hf.continuation import Continuation
from rlplug.backends.hf.control_tokens import ControlTokens
from rlplug.backends.hf.given_text import GivenTurn, GivenTurns, has_prefill, is_trained
from rlplug.backends.hf.image_processor import ImageProcessor, vision_token_ids
from rlplug.backends.hf.messages import Messages, Options
from rlplug.backends.hf.reply_parser import ReplyParser
from rlplug.backends.hf.tokenizer_files import end_ids, load_tokenizer, text_config
from rlplug.backends.hf.turn_format import TurnFormat
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import TAG as IMAGE_TAG
from rlplug.interfaces.images import Image
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.replies import ParsedReply
from rlplug.interfaces.types import Message, Prompt, Task, Turn
from rlplug.toolkit.conversation import read_messages, read_tools
from rlplug.toolkit.markup import TAG

Encoded = tuple[list[int], list[int]]
"""One turn: the ids of its prompt, and those of its completion."""
_ENCODING = threading.Lock()
"""transformers keeps `split_special_tokens` in the tokenizer during a call, so two threads must not encode at once."""


class ChatTokenizer(Tokenizer):
    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        adapter: Path | None = None,
        check_prompts: bool = True,
        image_options: Mapping[str, Any] | None = None,
    ) -> None:
        """`adapter` is the folder of an adapter that brings its own tokenizer, chat template or end tokens."""
        self.inner: Any = load_tokenizer(folder, trust_remote_code, adapter)
        """transformers' tokenizer."""
        self._folder = folder
        self._adapter = adapter
        self._image_options = image_options or {}
        self.writer: ChatTokenizer | None = None
        """The policy's tokenizer, if this model reads the ids which that one makes, as a teacher does."""
        config = text_config(folder)
        self.context_length = config.get("max_position_embeddings") or config.get("n_positions")
        self.start_id = self.inner.eos_token_id if self.inner.bos_token_id is None else self.inner.bos_token_id
        self._template = ChatTemplate(self.inner, refuses_lost_text=check_prompts, images=lambda: self.images)

        self.declared_end_ids = end_ids(self.inner, folder, adapter)
        """The end tokens that the model's files name. `end_ids` also has those that its template ends turns with."""
        added = self.inner.added_tokens_decoder
        ids = {each.content: index for index, each in added.items() if each.special or TAG.fullmatch(each.content)}
        declared = [added[token].content for token in self.declared_end_ids if token in added]
        self._format = TurnFormat(self._template, ids, declared)
        template_ends = self._format.end_tokens if self.inner.chat_template else set()
        self.end_ids = self.declared_end_ids | {ids[token] for token in template_ends}

    @cached_property
    def images(self) -> ImageProcessor:
        """The model's processor. It loads with the first image, and refuses a model that has no vision tower."""
        writer = self.writer.images if self.writer else None
        return ImageProcessor(self._folder, self._adapter, self.inner, self._image_options, writer)

    def encode(self, prompt: Prompt, **template_options: Any) -> list[int]:
        options = self._options(template_options)
        if isinstance(prompt, str):
            _refuse_tools(options)
            return self._encode_text(prompt)
        messages = self._read(prompt, may_be_prefilled=options.get("continue_final_message") is not False)
        if not messages:
            raise RlplugError("A prompt has no messages. Give it a user's message.")
        if not self.inner.chat_template:
            return self._encode_text(_without_template(messages, options))
        return self._tokenise(self._template.prompt(messages, options))  # The template writes the special tokens.

    def render(self, messages: list[Message], **template_options: Any) -> str:
        if not self.inner.chat_template:
            raise RlplugError("The model has no chat template. Use one that has, or set chat=false on the tasks.")
        options = self._options(template_options)
        may_be_prefilled = options.get("continue_final_message") is not False
        return self._template.prompt(self._read(messages, may_be_prefilled), options)

    def stand_in(self, image: Image) -> tuple[Image, int]:
        return self.images.stand_in(image)

    def quote(self, text: str) -> str:
        return self._control.quoting.quote(text)

    def encode_after(
        self, history: Prompt, reply: Sequence[int], messages: list[Message], **template_options: Any
    ) -> list[int]:
        """The ids that close the sampled `reply` to `history`, add `messages` and open the next completion."""
        # An environment may echo what the model wrote, so every special token is quoted.
        new_messages = cast(Messages, read_messages(messages))
        finished = new_messages[:-1] if has_prefill(new_messages) else new_messages
        new_messages[: len(finished)] = self._control.quoted_value(finished)
        if isinstance(history, str) or not self.inner.chat_template:
            return self._tokenise("\n" + "".join(f"{each['content']}\n" for each in new_messages), after=reply)

        has_ended = reply[-1] in self.end_ids
        end_token = self.decode(reply[-1:], special=True) if has_ended else None
        reply_text = self.decode(reply[:-1] if has_ended else reply, special=True)
        continuation = Continuation(self._template, self._format, self._options(template_options))
        text = continuation.text(cast(Messages, read_messages(history)), reply_text, end_token, new_messages)
        return self._tokenise(text, after=reply)

    def encode_given(self, prompt: Prompt, completion: Prompt, **template_options: Any) -> list[Encoded]:
        """Encodes a data set's own completion, as in SFT: (prompt ids, completion ids) for each trained message."""
        options = self._options(template_options)
        if isinstance(prompt, str) and isinstance(completion, str):
            _refuse_tools(options)
            return [self._plain_turn(prompt, completion)]
        history = self._read(_as_messages(prompt, "user"), may_be_prefilled=True)
        replies = self._read(_as_messages(completion, "assistant"), may_be_prefilled=False)
        if self.inner.chat_template:
            turns = GivenTurns(self._template, self._format, options).of(history, replies)
            return [self._chat_turn(turn) for turn in turns]

        encoded = []
        for index, message in enumerate(replies):
            if is_trained(message):
                _refuse_without_template([message])
                prompt_text = _without_template([*history, *replies[:index]], options)
                encoded.append(self._plain_turn(prompt_text, message["content"]))
        return encoded

    def encode_exchange(self, task: Task, reply: str) -> list[int]:
        """A task's prompt with a finished completion, as a classifier expects it."""
        if isinstance(task.prompt, str):
            return self._with_images(task.prompt + reply, self._inner_encode)
        messages = self._read(task.prompt, may_be_prefilled=True)
        start = messages.pop()["content"] if has_prefill(messages) else ""
        messages += self._control.quoted([{"role": "assistant", "content": start + reply}])
        if not self.inner.chat_template:
            lines = self._control.quoting.unquote("\n".join(message["content"] for message in messages))
            return self._with_images(lines, partial(self._inner_encode, split_special_tokens=True))
        # The task's `chat_template_kwargs` are meant for the policy's template, and not for this one.
        return self._tokenise(self._template.exchange(messages, self._options({"tools": task.tools})))

    def parse_reply(self, turn: Turn, tools: Sequence[dict[str, Any]] = (), hermes: bool = False) -> ParsedReply:
        return self._parser.parse(turn, read_tools(tools), hermes)

    def call_example(self) -> str | None:
        syntax = self._format.reply.calls if self.inner.chat_template else None
        if syntax:
            return syntax.example
        return "" if self._parser.has_response_template else None

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """An image is written as its tag."""
        if min(ids, default=0) >= 0:
            return self._decode_text(ids, special)
        text = ""
        seen: Counter[int] = Counter()  # An image's tokens may come in several runs, as its tiles do.
        for image_token, run in groupby(ids, key=lambda token: min(token, 0)):
            if not image_token:
                text += self._decode_text(list(run), special)
                continue
            image = Image.with_token(image_token)
            if seen[image_token] % self.images.count(image) == 0:
                text += str(image)
            seen[image_token] += len(list(run))
        return text

    def _decode_text(self, ids: Sequence[int], special: bool) -> str:
        return str(self.inner.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self.inner.get_vocab())

    def _read(self, conversation: list[Message], may_be_prefilled: bool) -> Messages:
        """The messages in their one form, since a plugin may have built them by hand, and with their text quoted."""
        messages = cast(Messages, read_messages(conversation))
        self._control.refuse_formatted(messages)
        return self._control.quoted(messages, may_be_prefilled and has_prefill(messages))

    def _options(self, options: Options) -> Options:
        """No tools means no key: Llama 3.1's template demands a call even for an empty list."""
        tools = self._control.quoted_value(read_tools(options.get("tools")))
        others = {name: value for name, value in options.items() if name != "tools"}
        return others | {"tools": tools} if tools else others

    def _chat_turn(self, turn: GivenTurn) -> Encoded:
        prompt_ids = self._tokenise(turn.prompt)
        ids = self._tokenise(_without_images(turn.completion), after=prompt_ids)
        ends = [index for index, token in enumerate(ids) if token in self.end_ids]
        if not ends:
            return prompt_ids, self._ended(ids)
        # What a template writes after the end token is never sampled.
        if len(self.decode(ids[ends[0] + 1 :], special=True)) > len(turn.closing):
            token = self.decode([ids[ends[0]]], special=True)
            raise RlplugError(
                f"The model's chat template writes the end token {token} within the assistant's turn, so sampling "
                "would drop the rest of it. Split the message, or take that token out of the model's eos_token_id."
            )
        return prompt_ids, ids[: ends[0] + 1]

    def _plain_turn(self, prompt: str, completion: str) -> Encoded:
        prompt_ids = self._encode_text(prompt)
        completion = _without_images(completion)
        if prompt:
            return prompt_ids, self._ended(self._tokenise(completion, after=prompt_ids))
        whole = self._ended(self._encode_text(completion))
        return whole[:1], whole[1:]  # Nothing predicts the very first token.

    def _ended(self, ids: list[int]) -> list[int]:
        """`ids`, with an end token appended unless the last is one."""
        if ids and ids[-1] in self.end_ids:
            return ids
        default = self.inner.eos_token_id
        if default is None:
            default = min(self.end_ids, default=None)
        if default is None:
            raise RlplugError("The model has no end token to close a completion with. Set its tokenizer's eos_token.")
        return [*ids, default]

    def _encode_text(self, text: str) -> list[int]:
        """Of the special tokens that the tokenizer adds, a prompt gets only BOS, and only if it lacks one."""
        bos = [self.inner.bos_token_id]
        tokenizer_adds_bos = self._inner_encode(text)[:1] == bos
        ids = self._tokenise(text)
        if tokenizer_adds_bos and ids[:1] != bos:
            return bos + ids
        return ids

    def _tokenise(self, text: str, after: Sequence[int] = ()) -> list[int]:
        """Adds no special tokens, and keeps quoted ones as text. The ids `after` which it comes stay as they are."""
        last_text_token = [token for token in after[-1:] if token >= 0]
        return self._with_images(text, partial(self._tokenise_text, after=last_text_token))

    def _with_images(self, text: str, tokenise: Callable[[str], list[int]]) -> list[int]:
        if IMAGE_TAG.search(text):
            return self.images.tokenise(text, tokenise)
        return tokenise(text)

    def _tokenise_text(self, text: str, after: Sequence[int]) -> list[int]:
        ids: list[int] = []
        for piece, quoted in self._control.quoting.pieces(text):
            if not quoted or piece in self._control.special:
                ids += self._piece_after(ids or after, piece, split_special_tokens=quoted)
            else:  # transformers can split only a special token. Another is no longer found once it is cut in two.
                ids += self._piece_after(ids or after, piece[0])
                ids += self._piece_after(ids, piece[1:])
        return ids

    def _inner_encode(self, text: str, **options: bool) -> list[int]:
        with _ENCODING:
            return list(self.inner.encode(text, **options))

    def _piece_after(self, before: Sequence[int], text: str, **options: bool) -> list[int]:
        """Tokenises a text as the sequel of `before`. Taken alone, SentencePiece would begin it with a space."""
        if before and text:
            for anchor in (self.decode(before[-1:], special=True), "\n"):
                anchor_ids = self._inner_encode(anchor, add_special_tokens=False, **options)
                ids = self._inner_encode(anchor + text, add_special_tokens=False, **options)
                if anchor_ids and ids[: len(anchor_ids)] == anchor_ids:
                    return ids[len(anchor_ids) :]
        return self._inner_encode(text, add_special_tokens=False, **options)

    @cached_property
    def _control(self) -> ControlTokens:
        structure = self._template.structure() if self.inner.chat_template else ""
        return ControlTokens(self.inner, structure, self.end_ids, vision_token_ids(self._folder))

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.inner, self._format if self.inner.chat_template else None, self._control, self.end_ids)


def _as_messages(prompt: Prompt, role: Any) -> list[Message]:
    return [Message(role=role, content=prompt)] if isinstance(prompt, str) else prompt


def _without_images(completion: str) -> str:
    if IMAGE_TAG.search(completion):
        raise RlplugError("A completion holds an image, which the model cannot write. Put it in the user's message.")
    return completion


def _refuse_tools(options: Options) -> None:
    if "tools" in options:
        raise RlplugError("A prompt is plain text, which has no place for its tools. Give it as messages.")


def _without_template(messages: Messages, options: Options) -> str:
    """For a base model: the instructions and the question on a line each, and then any prefill."""
    prefill = messages[-1]["content"] if has_prefill(messages) else ""
    lines = messages[:-1] if has_prefill(messages) else messages
    _refuse_without_template(messages, list(options))
    for message in lines:
        if message["role"] in ("assistant", "tool"):
            raise RlplugError(
                f"The model has no chat template, so nothing would mark the role of the {message['role']}'s message. "
                "Use a model that has one, or give the conversation as text."
            )
    return "".join(f"{message['content']}\n" for message in lines) + prefill


def _refuse_without_template(messages: Messages, option_names: Sequence[str] = ()) -> None:
    fields = [field for message in messages for field in ("tool_calls", "reasoning_content") if field in message]
    for name in (*option_names, *fields):
        raise RlplugError(
            f"The model has no chat template to write {name}. Use a model that has one, or remove {name}."
        )
