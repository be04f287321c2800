"""`rlplug train` on the null runtime: python null_train.py REPORT MEAN_LENGTH OVERRIDES.

A MEAN_LENGTH of inf ends no completion. Beside the command are the stand-ins for what needs a value from the device.
The probes that hold an error to a limit need none, since they read an error of zero. So is each loss and gradient.
"""

import json
import sys
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import ClassVar

import numpy as np
import tiny
import torch
from readings import readings
from torch.utils._pytree import tree_map

import rlplug
from rlplug import cli
from rlplug.backends.scheduler import Drawn
from rlplug.backends.torch import image_probe
from rlplug.backends.torch.decoding import decoder
from rlplug.backends.torch.vision import Vision
from rlplug.training.saving import Saver


@dataclass
class Checksum(rlplug.Reward):
    """Seldom ties, so that no completion is left out of the update."""

    def score(self, turn):
        return sum(turn.ids) % 1009 / 1009


@dataclass
class Spread(rlplug.Selector):
    """Samples all the groups, and trains on a few: from the one with the longest completion to that with the shortest.

    An update's memory is that of its largest micro-batch, while the host's time grows with their number.
    """

    groups: int = 8

    def select(self, runtime):
        ranked = sorted(super().select(runtime), key=lambda group: -max(len(turn.ids) for turn in group.turns))
        places = np.linspace(0, len(ranked) - 1, self.groups).round().astype(int)
        return [ranked[place] for place in np.unique(places)]


@dataclass
class Hoarding(rlplug.Selector):
    """After the second rollout, takes memory that it never frees."""

    def select(self, runtime):
        groups = super().select(runtime)
        if runtime.step == 2:
            self._hoard = torch.empty(2**31, dtype=torch.uint8, device="cuda")
        return groups


@dataclass
class Counted(rlplug.Processor):
    """Counts how often Python runs `advance`, which only decoding calls."""

    calls: ClassVar[list] = []

    def advance(self, states, tokens, xp):
        self.calls.append(None)
        return states + 1

    def process(self, logits, states, xp):
        return logits + states[:, None]


@dataclass
class Report(rlplug.Tracker):
    """A line of JSON after loading, after each step, and at the end, however the run ends."""

    file: str = ""

    @rlplug.hookimpl
    def rlplug_run_start(self, runtime):
        write(self.file, "loaded")

    @rlplug.hookimpl
    def rlplug_step_end(self, runtime, metrics, groups):
        if groups:
            write(self.file, "step", metrics={**metrics, "processor_calls": len(Counted.calls)})
            Counted.calls.clear()


def write(file, event, **more):
    with Path(file).open("a") as lines:
        print(json.dumps({"event": event, **readings(), **more}), file=lines)


def invented_tokens(read, rng, mean_length, drawn):
    """Letters, and an end token once in `mean_length`."""
    shape = read(drawn).tokens.shape
    letters = rng.integers(len(tiny.SPECIAL), len(tiny.VOCABULARY), shape)
    ends = rng.random(shape) < 1 / mean_length
    return Drawn(np.where(ends, tiny.EOS, letters), np.zeros(shape, np.float32))


def true_on_the_device(compare):
    """The comparison still runs, and checks its arguments."""

    @wraps(compare)
    def answer(first, second, *arguments, **options):
        return compare(first, second, *arguments, **options) or (first.is_cuda and first.shape == second.shape)

    return answer


def stand_in_for_images():
    """Qwen3-VL reads an image's grid and its tokens' places from the device. Here the grid stays on the host."""
    from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

    processed = Vision.processed

    def with_grid_on_host(self, image, function):
        inputs = processed(self, image, function)
        return inputs | {"image_grid_thw": torch.from_numpy(self.tower.grids[image.width, image.height])}

    def uploading(function, *arguments, **options):
        return tree_map(torch.Tensor.cuda, function(*arguments, **options))

    def at_the_start(self, hidden, is_image, features):
        hidden = hidden.clone()
        hidden[0, : len(features)] += features
        return hidden

    def without_cudnn(self, patches):
        return torch.nn.functional.linear(patches, self.proj.weight.flatten(1), self.proj.bias)

    def as_text(model, vision, placeholder, image, features, row):
        ids = torch.tensor([row], device="cuda").clamp(min=0)
        return model.base_model.language_model(input_ids=ids, use_cache=False).last_hidden_state[0]

    Vision.processed = with_grid_on_host
    for name in ("get_vision_interpolation_indices_and_weights", "get_vision_position_ids"):
        setattr(qwen, name, partial(uploading, getattr(qwen, name)))
    qwen.Qwen3VLTextModel._deepstack_process = at_the_start
    qwen.Qwen3VLVisionPatchEmbed.forward = without_cudnn
    image_probe._own_states = as_text


def main(report, mean_length, *overrides):
    decoder._read = partial(invented_tokens, decoder._read, np.random.default_rng(0), float(mean_length))
    if any("vision_model" in override for override in overrides):
        stand_in_for_images()
    torch.equal = true_on_the_device(torch.equal)
    torch.allclose = true_on_the_device(torch.allclose)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN needs a real driver.
    Saver._write = lambda saver: None  # A checkpoint would be many gigabytes of zeros.
    try:
        return cli.main(["train", "tracker=null_train:Report", f"tracker.file={report}", *overrides])
    finally:
        write(report, "end")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
