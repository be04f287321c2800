"""One tokenizer for sampling and training, on either back end."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlplug import Prompt, RlplugError, Tokenizer
from rlplug.errors import first_line

logger = logging.getLogger(__name__)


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
        self.end_ids = frozenset(i for ids in declared for i in (ids if isinstance(ids, list) else [ids])) - {None}
        self.context_length = config.get("max_position_embeddings") or config.get("n_positions")
        self._warned = False

    def encode(self, prompt: Prompt, **template_options: Any) -> list[int]:
        if not isinstance(prompt, str):
            if self.inner.chat_template:
                # The template writes the special tokens itself.
                return list(self.inner.encode(self._render(prompt, template_options), add_special_tokens=False))
            if not self._warned:
                logger.warning("The model has no chat template, so messages are joined by line breaks.")
                self._warned = True
            prompt = "".join(f"{message['content']}\n" for message in prompt)
        ids, bare = self.inner.encode(prompt), self.inner.encode(prompt, add_special_tokens=False)
        # Of the tokens that a tokenizer adds, a prompt takes the opening one, unless it has it already.
        bos = [self.inner.bos_token_id]
        return list(bos + bare if ids[:1] == bos != bare[:1] else bare)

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

    def _render(self, messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
        from jinja2 import TemplateError

        # A chat that ends with the assistant's words is continued, as in TRL.
        unfinished = messages[-1]["role"] == "assistant"
        options = {"add_generation_prompt": not unfinished, "continue_final_message": unfinished} | options
        try:
            return str(self.inner.apply_chat_template(messages, tokenize=False, **options))
        except TemplateError as error:
            raise RlplugError(
                f"The model's chat template refused a prompt ({error}). Change the messages or task.system."
            ) from error


def _settings(file: Path) -> dict[str, Any]:
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
