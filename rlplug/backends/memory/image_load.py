"""Measures the tasks' images for the memory plan, with the model's processor and without its tower."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rlplug.backends.hf.model_files import read_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.interfaces.images import Image, images_in_text
from rlplug.interfaces.types import Task

DEFAULT_PATCH_SIZE = 14


@dataclass(frozen=True)
class ImageLoad:
    """The images of the prompt that has the most tokens of them."""

    tokens: int
    """What they add to the prompt."""
    patches: int
    """The length of the tower's input for them all."""


def image_load(model: Pretrained, sets: Iterable[Sequence[Task]]) -> ImageLoad | None:
    """None if no prompt has an image. Only the prompts with the most pixels and with the most images are processed."""
    tower = read_config(model.folder).get("vision_config")
    if not tower:
        return None
    prompts = [images_in_text(repr(task.prompt)) for tasks in sets for task in tasks]
    if not any(prompts):
        return None
    processor = model.text.images

    def pixels(images: list[Image]) -> int:
        return sum(image.width * image.height for image in images)

    def tokens(images: list[Image]) -> int:
        return sum(len(processor.ids(image)) for image in images)

    largest = max(max(prompts, key=pixels), max(prompts, key=len), key=tokens)
    values = sum(processor.inputs(image)["pixel_values"].size for image in largest)
    values_per_patch = 3 * tower.get("patch_size", DEFAULT_PATCH_SIZE) ** 2 * tower.get("temporal_patch_size", 1)
    return ImageLoad(tokens(largest), values // values_per_patch)
