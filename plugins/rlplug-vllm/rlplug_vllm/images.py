"""Prompts with images, as vLLM takes them: a marker for each image, which it expands itself, and the pictures.

Ids that are expanded already would be expanded again. So each reply brings the server's ids, which must be ours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rlplug import RlplugError, Tokenizer
from rlplug.toolkit import data_uri

ROUTE = "/inference/v1/generate"
"""The only route that takes token ids together with images."""
_data_uri = lru_cache(maxsize=16)(data_uri)  # A group's completions have the same images.


class Unplaceable(RlplugError):
    """vLLM would read a context otherwise than the trainer, because of the text around its images."""


@dataclass(frozen=True)
class ImagePrompt:
    marked_ids: list[int]
    expanded_ids: list[int]
    """What the server must make of them."""
    placeholder: int
    parts: list[dict[str, Any]]

    def body(self, model: str, sampling_params: dict[str, Any]) -> dict[str, Any]:
        return {
            "model": model,
            "token_ids": self.marked_ids,
            "content_parts": self.parts,
            "sampling_params": sampling_params,
            "return_token_ids": True,
        }

    def check(self, reply: dict[str, Any], url: str) -> None:
        theirs = reply.get("prompt_token_ids") or []
        if theirs == self.expanded_ids:
            return
        their_count = theirs.count(self.placeholder)
        our_count = self.expanded_ids.count(self.placeholder)
        if their_count != our_count:
            raise RlplugError(
                f"{url} makes {their_count} tokens of a prompt's images, and the trainer {our_count}. Serve the model "
                "with the run's processor, and give model.processor_kwargs to vLLM's --mm-processor-kwargs."
            )
        raise Unplaceable(f"{url} writes other tokens around a prompt's images than the trainer")


def image_prompt(ids: Sequence[int], tokenizer: Tokenizer) -> ImagePrompt:
    """It is slow, since it encodes the pictures."""
    processor = getattr(tokenizer, "images", None)
    if processor is None:
        raise RlplugError("vLLM takes images only for model=causal_lm.")
    marked_ids = processor.with_markers(ids)
    if marked_ids is None:
        raise Unplaceable("vLLM cannot place an image after an image placeholder that the policy has sampled")
    images = [placement.image for placement in processor.placements(ids)]
    parts = [{"type": "image_url", "url": _data_uri(image), "uuid": image.hash} for image in images]
    expanded_ids = [processor.token_id if token < 0 else token for token in ids]
    return ImagePrompt(marked_ids, expanded_ids, processor.token_id, parts)


def has_images(ids: Sequence[int]) -> bool:
    return min(ids) < 0
