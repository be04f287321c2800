"""One tokenizer for sampling and training, on either back end."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rlplug.backends.hf.chat_template import ChatTemplate
from rlplug.backends.hf.given_text import ChatTurns, Encoded, Ends, plain_turn
from rlplug.backends.hf.messages import Messages
from rlplug.backends.hf.quoting import MARK, Quoting, any_of
from rlplug.backends.hf.tokenizer_files import end_ids, load_tokenizer, read_settings
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Prompt

# A prompt names these to ask for a format, and there the model should see its own tokens.
_FORMAT_TAG = re.compile(r"</?(?:think|answer|tools?|tool_\w+)>|\[/?THINK\]")


class ChatTokenizer(Tokenizer):
    def __init__(
        self, folder: Path, trust_remote_code: bool, adapter: Path | None = None, check_prompts: bool = True
    ) -> None:
        """`adapter` is the folder of one that brings its own tokenizer, chat template or end tokens."""
        self.inner: Any = load_tokenizer(folder, trust_remote_code, adapter)
        self.end_ids = end_ids(self.inner, folder, adapter)
        config = read_settings(folder / "config.json")
        config |= config.get("text_config") or {}
        self.context_length = config.get("max_position_embeddings") or config.get("n_positions")
        self._check_prompts = check_prompts
        self._template = ChatTemplate(self.inner, check_prompts)
        self._special = {token.content for token in self.inner.added_tokens_decoder.values() if token.special}
        self._quoting = Quoting(self._special)

    def encode(self, prompt: Prompt, **template_options: Any) -> list[int]:
        if not isinstance(prompt, str):
            if self.inner.chat_template:
                # The template writes the special tokens itself.
                return self._ids(self._template.prompt(self._guarded(prompt), template_options))
            self._template.warn_once("The model has no chat template, so messages are joined by line breaks.")
            prompt = "".join(f"{text}\n" for text in self._texts(self._guarded(prompt)))
        ids, bare = self.inner.encode(prompt), self._ids(prompt)
        # Of the tokens that a tokenizer adds, a prompt takes the opening one, unless it has it already.
        bos = [self.inner.bos_token_id]
        return list(bos + bare if ids[:1] == bos != bare[:1] else bare)

    def quote(self, text: str) -> str:
        return self._quoting.quote(text)

    def encode_after(
        self, history: Prompt, reply: Sequence[int], messages: list[dict[str, Any]], **template_options: Any
    ) -> list[int]:
        flat = self._template.flattened(messages)
        messages = [message | {"content": self.quote(message["content"])} for message in flat]  # It may be an echo.
        if isinstance(history, str) or not self.inner.chat_template:
            text = "".join(f"\n{message['content']}" for message in messages) + "\n"
        else:
            text = self._render_after(history, messages, template_options)
        ids = self._ids(text)
        # If the model sampled the token with which the template closes a completion, it is there already.
        if reply[-1] in self.end_ids and reply[-1] in ids:
            place = ids.index(reply[-1])
            return ids if self.decode(ids[:place], special=True).strip() else ids[place + 1 :]
        return ids

    def encode_given(self, prompt: Prompt, completion: Prompt, **template_options: Any) -> list[Encoded]:
        if isinstance(prompt, str) and isinstance(completion, str):
            return [plain_turn(prompt, completion, self.encode, self._ends)]
        asked = self._guarded([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        replies = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        if self.inner.chat_template:
            turns = ChatTurns(self._template, template_options, self._ids, self.quote, self._ends)
            return turns.of(asked, self._guarded(replies))
        self._template.warn_once("The model has no chat template, so messages are joined by line breaks.")
        texts = self._texts(messages := [*asked, *self._guarded(replies)])
        return [
            plain_turn("".join(f"{text}\n" for text in texts[:place]), texts[place], self.encode, self._ends)
            for place in range(len(asked), len(messages))
            if messages[place]["role"] == "assistant" and messages[place].get("weight") != 0
        ]

    def encode_exchange(self, prompt: Prompt, reply: str) -> list[int]:
        """A prompt with its completion, closed as a classifier expects."""
        if isinstance(prompt, str):
            return list(self.inner.encode(prompt + reply))
        messages = [*prompt, {"role": "assistant", "content": reply}]
        if not self.inner.chat_template:
            return list(self.inner.encode("\n".join(self._texts(messages))))
        return list(self.inner.encode(self._template.exchange(messages), add_special_tokens=False))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self.inner.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self.inner.get_vocab())

    def _ids(self, text: str) -> list[int]:
        ids = []
        for piece, quoted in self._quoting.pieces(text):
            ids += self.inner.encode(piece, add_special_tokens=False, split_special_tokens=quoted)
        return ids

    def _texts(self, messages: Messages) -> list[str]:
        return [str(message.get("content") or "") for message in self._template.flattened(messages)]

    def _guarded(self, messages: Messages) -> Messages:
        """Without control tokens in what the user and the system say. A prefill may need them."""
        guarded = self._template.flattened(messages) if self._check_prompts else list(messages)
        for index, message in enumerate(guarded):
            content = message.get("content")
            if message["role"] != "assistant" and isinstance(content, str) and self._watched.search(content):
                guarded[index] = message | {"content": self._watched.sub(self._guard, content)}
        return guarded

    def _guard(self, found: re.Match[str]) -> str:
        token = found[0]
        if self._check_prompts and token in self._control and token in self._special:
            self._template.warn_once(
                f"A message spells out the control token {token}, which the model gets as plain text. "
                "If your prompts are formatted already, give them as text and set task.chat=false."
            )
            return self.quote(token)
        self._template.warn_once(
            f"A message spells out {token}, which the model gets as that one token. Remove it if text was meant."
        )
        return token

    @cached_property
    def _ends(self) -> Ends:
        usual = min(self.end_ids, default=None) if self.inner.eos_token_id is None else self.inner.eos_token_id
        return Ends(usual, {index: self.decode([index], special=True) for index in self.end_ids})

    @cached_property
    def _control(self) -> set[str]:
        """The tokens that open and close turns. One of them in a message would end it early."""
        structure = self._template.structure() if self.inner.chat_template else ""
        ends = {*self.end_ids, self.inner.bos_token_id, self.inner.pad_token_id}
        return {
            token.content
            for index, token in self.inner.added_tokens_decoder.items()
            if index in ends or (token.content.startswith(("<", "[")) and token.content in structure)
        }

    @cached_property
    def _watched(self) -> re.Pattern[str]:
        return any_of(token for token in self._special | self._control if not _FORMAT_TAG.fullmatch(token))

    def _render_after(
        self, history: list[dict[str, Any]], messages: list[dict[str, Any]], options: dict[str, Any]
    ) -> str:
        """What the template writes after a completion. What it would make of that and of earlier turns is unused."""
        # If the history ends with the assistant's message, the completion continued that.
        earlier = history[:-1] if history[-1]["role"] == "assistant" else history
        before = [*earlier, {"role": "assistant", "content": MARK}]
        marked = [message | {"content": MARK} for message in messages]
        if self._template.unchecked(before + marked, options).count(MARK) != 1 + len(messages):
            roles = ", ".join(dict.fromkeys(message["role"] for message in [before[-1], *messages]))
            raise RlplugError(
                f"The model's chat template drops or repeats a message ({roles}), so the conversation cannot go on. "
                "Use another role or model."
            )
        return self._template.unchecked(before + messages, options).partition(MARK)[2]
