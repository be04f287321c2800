"""One tokenizer for sampling and training, on either back end."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Prompt

logger = logging.getLogger(__name__)
# These stand in for text while a template is rendered. No template trims, escapes or recases them.
ESCAPE = "0rlplug0"
MARK = f"{ESCAPE}mark0"
QUOTED = re.compile(f"{ESCAPE}([0-9a-f]+)q")


class ChatTokenizer(Tokenizer):
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        from transformers import AutoTokenizer

        try:
            self.inner: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise RlplugError(f"Cannot load the tokenizer in {folder} ({first_line(error)}).") from error
        config, generation = _settings(folder / "config.json"), _settings(folder / "generation_config.json")
        config |= config.get("text_config") or {}
        declared = [self.inner.eos_token_id, config.get("eos_token_id"), generation.get("eos_token_id")]
        listed = (ids if isinstance(ids, list) else [ids] for ids in declared)
        self.end_ids = frozenset(token for ids in listed for token in ids if token is not None)
        self.context_length = config.get("max_position_embeddings") or config.get("n_positions")
        self._warned = False
        special = [token.content for token in self.inner.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [ESCAPE, *special])))

    def encode(self, prompt: Prompt, **template_options: Any) -> list[int]:
        if not isinstance(prompt, str):
            if self.inner.chat_template:
                # The template writes the special tokens itself.
                return self._ids(self._render(prompt, template_options))
            if not self._warned:
                logger.warning("The model has no chat template, so messages are joined by line breaks.")
                self._warned = True
            prompt = "".join(f"{message['content']}\n" for message in prompt)
        ids, bare = self.inner.encode(prompt), self._ids(prompt)
        # Of the tokens that a tokenizer adds, a prompt takes the opening one, unless it has it already.
        bos = [self.inner.bos_token_id]
        return list(bos + bare if ids[:1] == bos != bare[:1] else bare)

    def quote(self, text: str) -> str:
        return self._special.sub(lambda token: f"{ESCAPE}{token[0].encode().hex()}q", text)

    def encode_after(
        self, history: Prompt, reply: Sequence[int], messages: list[dict[str, Any]], **template_options: Any
    ) -> list[int]:
        messages = [message | {"content": self.quote(message["content"])} for message in messages]  # It may be an echo.
        if isinstance(history, str) or not self.inner.chat_template:
            text = "".join(f"\n{message['content']}" for message in messages) + "\n"
        else:
            text = self._render_after(history, messages, template_options)
        ids = self._ids(text)
        # If the model sampled the token with which the template closes a reply, it is there already.
        if reply[-1] in self.end_ids and reply[-1] in ids:
            place = ids.index(reply[-1])
            return ids if self.decode(ids[:place], special=True).strip() else ids[place + 1 :]
        return ids

    def encode_exchange(self, prompt: Prompt, reply: str) -> list[int]:
        """A prompt with its reply, closed as a classifier expects."""
        if isinstance(prompt, str):
            return list(self.inner.encode(prompt + reply))
        messages = [*prompt, {"role": "assistant", "content": reply}]
        if not self.inner.chat_template:
            return list(self.inner.encode("\n".join(str(message["content"]) for message in messages)))
        text = self._render(messages, {"continue_final_message": False})
        return list(self.inner.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return str(self.inner.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self.inner.get_vocab())

    def _ids(self, text: str) -> list[int]:
        ids = []
        for place, piece in enumerate(QUOTED.split(text)):
            quoted = place % 2 == 1
            spelled = bytes.fromhex(piece).decode() if quoted else piece
            ids += self.inner.encode(spelled, add_special_tokens=False, split_special_tokens=quoted)
        return ids

    def _render_after(
        self, history: list[dict[str, Any]], messages: list[dict[str, Any]], options: dict[str, Any]
    ) -> str:
        """What the template writes after a reply. What it would make of the reply and of earlier turns is unused."""
        earlier = history[:-1] if history[-1]["role"] == "assistant" else history  # The reply continued that message.
        before = [*earlier, {"role": "assistant", "content": MARK}]
        marked = [message | {"content": MARK} for message in messages]
        if self._render(before + marked, options).count(MARK) != 1 + len(messages):
            roles = ", ".join(dict.fromkeys(message["role"] for message in [before[-1], *messages]))
            raise RlplugError(
                f"The model's chat template drops or repeats a message ({roles}), so the conversation cannot go on. "
                "Use another role or model."
            )
        return self._render(before + messages, options).partition(MARK)[2]

    def _render(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        from jinja2 import TemplateError

        # A chat that ends with the assistant's words is continued, as in TRL.
        unfinished = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not unfinished, "continue_final_message": unfinished} | options
        try:
            return str(self.inner.apply_chat_template(messages, tokenize=False, **options))
        except (TemplateError, TypeError) as error:
            raise RlplugError(
                f"The model's chat template refused a prompt ({error}). Change the messages or task.system."
            ) from error


def _settings(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
