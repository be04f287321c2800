"""The model's own processor, which turns an image into pixel values and says which tokens stand for it.

A chat template writes a *marker* for each image, such as `<|image_pad|>`. The processor expands it to the image's
*placeholders*, one for each vector of the vision tower, and to whatever tokens the family puts around and between them.
rlplug's ids are the same, but for `Image.token` in place of each placeholder (see `interfaces/images.py`).
"""

import copy
import inspect
import itertools
import json
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlplug.backends.hf.tokenizer_files import read_settings
from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.interfaces.images import TAG, Image, images_in_text

PROCESSOR = "processor_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
_VISION_TOKEN_KEY = re.compile(r"(image|video|boi|eoi|vision_start|vision_end)_token_(id|index)")
_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Placement:
    """One occurrence of an image in a sequence."""

    image: Image
    positions: NDArray[np.int64]
    """Where its vectors go, in their order."""


@dataclass(frozen=True)
class _Expansion:
    """What the marker of an image of some size becomes. It is small, since one is kept for each size."""

    short_ids: list[int]
    """With each run of placeholders written once."""
    short_text: str
    """Their text, which is much quicker to tokenise than the whole."""
    runs: list[int]
    """The length of each such run."""


class ImageProcessor:
    def __init__(
        self,
        folder: Path,
        adapter: Path | None,
        tokenizer: Any,
        options: Mapping[str, Any],
        writer: "ImageProcessor | None" = None,
    ) -> None:
        """`options` change the settings of transformers' processor, which are the adapter's if it has any.

        `writer` is the policy's processor, if this model reads the policy's ids. The two must then expand alike.
        """
        config = read_settings(folder / "config.json")
        token_id = config.get("image_token_id", config.get("image_token_index"))
        if "vision_config" not in config or token_id is None:
            raise RlplugError(
                f"A prompt has an image, but this {config.get('model_type')} model has no vision tower. "
                "Use a vision-language model, or data without images."
            )
        self.token_id: int = token_id
        """The model's placeholder."""
        self.inner: Any = _load(folder, _settings_folder(folder, adapter), tokenizer, options)
        """transformers' processor."""
        self.marker: str = str(self.inner.image_token)
        self._writer = writer
        self._expansions: dict[tuple[int, int], _Expansion] = {}
        self._announced: dict[tuple[int, int], int] = {}
        self._stand_ins: dict[tuple[int, bool], Image] = {}

    def ids(self, image: Image) -> list[int]:
        """What the image's marker expands to."""
        return self._expanded(self._expansion(image).short_ids, [image])

    def count(self, image: Image) -> int:
        """How many vectors the tower makes of the image."""
        return sum(self._expansion(image).runs)

    def check_vectors(self, image: Image, vectors: int) -> None:
        """Refuses a tower's output unless it has a vector for each of the image's tokens."""
        if vectors != self.count(image):
            raise RlplugError(
                f"The tower makes {vectors} vectors of {image}, and the processor {self.count(image)} tokens. "
                "Check the settings in model.processor_kwargs, and that the processor's files belong to this model."
            )

    def inputs(self, image: Image) -> dict[str, NDArray[Any]]:
        """The tower's inputs for this one image, such as `pixel_values` and `image_grid_thw`."""
        outputs = self._process(image, image.open())
        return {name: np.asarray(value) for name, value in outputs.items() if name not in _TEXT_OUTPUTS}

    def placements(self, ids: Sequence[int] | NDArray[np.int64]) -> list[Placement]:
        """Each occurrence of an image in a sequence, in order."""
        tokens = np.asarray(ids, np.int64)
        remaining = np.flatnonzero(tokens < 0)
        placements = []
        while len(remaining):
            image = Image.with_token(int(tokens[remaining[0]]))
            count = self.count(image)
            positions, remaining = remaining[:count], remaining[count:]
            if len(positions) < count or (tokens[positions] != image.token).any():
                raise RlplugError(
                    f"A context does not hold the {count} tokens of {image}. "
                    "Keep or drop an image whole, and encode it with the processor of the model that reads it."
                )
            placements.append(Placement(image, positions))
        return placements

    def tokenise(self, text: str, tokenise: Callable[[str], list[int]]) -> list[int]:
        """The ids of a text with tags. It is tokenised whole, since an expansion may merge with its neighbours."""
        short_text = TAG.sub(lambda tag: self._expansion(Image.with_hash(tag[1])).short_text, text)
        return self._expanded(tokenise(short_text), images_in_text(text))

    def _expanded(self, short_ids: list[int], images: list[Image]) -> list[int]:
        """The ids with a run of its image's token in place of each placeholder."""
        runs = [[image.token] * length for image in images for length in self._expansion(image).runs]
        if short_ids.count(self.token_id) != len(runs):
            placeholder = self.inner.tokenizer.decode([self.token_id])
            raise RlplugError(f"A prompt has more {placeholder} placeholders than images. Give an image for each.")
        ids: list[int] = []
        remaining = iter(runs)
        for token in short_ids:
            ids += next(remaining) if token == self.token_id else [token]
        return ids

    def with_markers(self, ids: Sequence[int]) -> list[int] | None:
        """The ids with each image's marker in place of its expansion, for a server that expands them itself.

        None if the policy has sampled a marker before an image, since a server would put the image there.
        """
        tokenizer = self.inner.tokenizer
        marker = tokenizer.convert_tokens_to_ids(self.marker)
        marked: list[int] = []
        done = 0
        placements = self.placements(ids)
        for count, placement in enumerate(placements):
            expansion = self.ids(placement.image)
            own = np.flatnonzero(np.array(expansion) < 0)
            marked += ids[done : placement.positions[0]]
            # The text at an expansion's edge, such as Gemma's newlines, may have merged with its neighbour's.
            for token in reversed(expansion[: own[0]]):
                rest = tokenizer.decode(marked.pop()).removesuffix(tokenizer.decode(token))
                marked += tokenizer.encode(rest, add_special_tokens=False)
            if marked.count(marker) > count:
                return None
            marked.append(marker)
            done = placement.positions[-1] + 1
            for token in expansion[own[-1] + 1 :]:
                rest = tokenizer.decode(ids[done]).removeprefix(tokenizer.decode(token))
                marked += tokenizer.encode(rest, add_special_tokens=False)
                done += 1
        return marked + list(ids[done:])

    def stand_in(self, image: Image) -> tuple[Image, int]:
        """An image of about the same number of tokens, and how many more this one has. It is for estimating lengths.

        The exact expansion of a new size takes a resize, and a data set of photos has thousands of sizes.
        """
        if not hasattr(self.inner, "_get_num_multimodal_tokens"):
            return image, 0
        tokens = self._announced_tokens(image)
        kind = round(4 * math.log2(tokens)), image.width > image.height
        stand_in = self._stand_ins.setdefault(kind, image)
        return stand_in, tokens - self._announced_tokens(stand_in)

    def _announced_tokens(self, image: Image) -> int:
        size = image.width, image.height
        if size not in self._announced:
            try:
                announced = self.inner._get_num_multimodal_tokens(image_sizes=[[image.height, image.width]])
            except ValueError as error:
                raise _refused(image, error) from error
            self._announced[size] = int(announced.num_image_tokens[0])
        return self._announced[size]

    def _expansion(self, image: Image) -> _Expansion:
        import PIL.Image

        size = image.width, image.height
        if size not in self._expansions:
            ids = self._process(image, PIL.Image.new("RGB", size))["input_ids"][0].tolist()
            short_ids = []
            runs = []
            for token, run in itertools.groupby(ids):
                if token == self.token_id:
                    short_ids.append(token)
                    runs.append(len(list(run)))
                else:
                    short_ids += run
            short_text = self.inner.tokenizer.decode(short_ids, clean_up_tokenization_spaces=False)
            if not runs or self.inner.tokenizer.encode(short_text, add_special_tokens=False) != short_ids:
                raise RlplugError(f"rlplug cannot read how {type(self.inner).__name__} places an image.")
            expansion = _Expansion(short_ids, short_text, runs)
            if self._writer:
                _require_equal(expansion, self._writer._expansion(image), image)
            self._expansions[size] = expansion
        return self._expansions[size]

    def _process(self, image: Image, pixels: Any) -> Any:
        try:
            return self.inner(text=[self.marker], images=[[pixels]], add_special_tokens=False, return_tensors="np")
        except ValueError as error:
            raise _refused(image, error) from error


def vision_token_ids(folder: Path) -> set[int]:
    """The special tokens that stand for or around an image. It reads only the model's config."""
    config = read_settings(folder / "config.json")
    return {value for key, value in config.items() if _VISION_TOKEN_KEY.fullmatch(key) and value is not None}


def export_processor(base: Path, adapter: Path | None, folder: Path, options: Mapping[str, Any]) -> None:
    """Writes the processor's files with the settings that the run has trained under."""
    for file in _settings_folder(base, adapter).glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)
    if not options:
        return
    whole = read_settings(folder / PROCESSOR)
    if whole:
        whole |= {name: value for name, value in options.items() if name in whole}
        if "image_processor" in whole:  # transformers 5 nests the settings here, and then reads no other file.
            whole["image_processor"] |= options
        (folder / PROCESSOR).write_text(json.dumps(whole, indent=2), encoding="utf-8")
    if (folder / IMAGE_PROCESSOR).is_file():
        settings = read_settings(folder / IMAGE_PROCESSOR) | dict(options)
        (folder / IMAGE_PROCESSOR).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def _settings_folder(base: Path, adapter: Path | None) -> Path:
    if adapter and any((adapter / name).is_file() for name in (PROCESSOR, IMAGE_PROCESSOR)):
        return adapter
    return base


def _require_equal(readers: _Expansion, writers: _Expansion, image: Image) -> None:
    """Counting a context's tokens is not enough: twice as many as the reader makes would pass for two images."""
    if (readers.short_ids, readers.runs) != (writers.short_ids, writers.runs):
        raise RlplugError(
            f"A teacher or a reference makes other tokens of an image of {image.width}x{image.height} pixels than the "
            f"policy, whose ids it reads: {sum(readers.runs)} in place of {sum(writers.runs)}. Choose a model with the "
            "policy's processor, or give the settings in which they differ as model.processor_kwargs."
        )


def _refused(image: Image, error: ValueError) -> RlplugError:
    return RlplugError(
        f"The model's processor refuses an image of {image.width}x{image.height} pixels ({first_line(error)}). "
        "Resize it, or leave it out."
    )


def _load(folder: Path, settings_folder: Path, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    """The family's processor, without its parts for video and audio. Those need torchvision, and images do not."""
    from transformers import PROCESSOR_MAPPING, AutoConfig
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        family: Any = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder, trust_remote_code=False))]
        image_processor = AutoImageProcessor.from_pretrained(settings_folder, trust_remote_code=False, **options)
        settings, _ = family.get_processor_dict(settings_folder)
    except ImportError as error:
        raise RlplugError("transformers needs torchvision for this model's images. Install it with pip.") from error
    except (OSError, ValueError, KeyError) as error:
        raise RlplugError(f"Cannot load the image processor in {folder} ({first_line(error)}).") from error

    class ForImages(family):  # type: ignore[misc]
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
            """Accepts None for the parts that are left out."""

    parts = family.get_attributes()
    own_names = [name for name in inspect.signature(family).parameters if name not in (*parts, "kwargs")]
    _check_names(options, [*own_names, *image_processor.valid_kwargs.__annotations__])
    _check_not_overridden(options, family)
    settings |= options
    arguments = {name: settings[name] for name in own_names if name in settings} | dict.fromkeys(parts)
    # Some processors add tokens to the tokenizer that they are given.
    return ForImages(**arguments | {"image_processor": image_processor, "tokenizer": copy.deepcopy(tokenizer)})


def _check_not_overridden(options: Mapping[str, Any], family: Any) -> None:
    """Some processors pass settings of their own with each image, as Gemma 3's does for `do_pan_and_scan`."""
    for name, value in getattr(family, "images_kwargs", {}).items():
        if options.get(name, value) != value:
            raise RlplugError(
                f"model.processor_kwargs: {family.__name__} sets {name} to {value} whatever its files say, so an "
                "export would not follow yours. Remove it."
            )


def _check_names(options: Mapping[str, Any], known: list[str]) -> None:
    """transformers ignores a setting that it does not know."""
    for name in options:
        if name not in known:
            near = get_close_matches(name, known, n=1)
            fix = f"Did you mean {near[0]}?" if near else f"It has {', '.join(sorted(known))}."
            raise RlplugError(f"model.processor_kwargs: the model's processor has no setting {name}. {fix}")
