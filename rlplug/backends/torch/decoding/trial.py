"""Holds the compiled and the captured decode step to the plain one, on the model and device that will use it."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from rlplug.backends.scheduler import Prompt, Row, Trunk
from rlplug.backends.torch.decoding.decoder import Decoder, Mode
from rlplug.backends.torch.decoding.graphs import without_host_reads
from rlplug.backends.torch.decoding.step import Step
from rlplug.interfaces.errors import first_line
from rlplug.interfaces.types import Sampling

logger = logging.getLogger(__name__)


def decoding_mode(build: Callable[[Mode], Decoder], wanted: Mode, dtype: torch.dtype) -> Mode:
    """As much of `wanted` as works."""
    mode, limit = replace(wanted, compiled=False, captured=False), 1e-3 if dtype == torch.float32 else 0.1
    expected = _decode(build(mode))
    for part, words in {"compiled": "compiled blocks", "captured": "CUDA graphs"}.items():
        if not getattr(wanted, part):
            continue
        try:
            states, drawn = actual = _decode(build(faster := replace(mode, **{part: True})))
            error = float(((states - expected[0]).norm(dim=-1) / expected[0].norm(dim=-1).mean()).max())
            obstacle = None if error <= limit else f"with them it is off by {error:.2g}"
            # A graph replays the very same kernels, while compiled ones round otherwise.
            if part == "captured" and not torch.equal(drawn[:, 0], expected[1][:, 0]):
                obstacle = "with them it draws other tokens"
        except Exception as failure:  # Whatever the compiler raises, the step does without it.
            obstacle = f"{first_line(getattr(failure, 'inner_exception', failure)):.200}"
        if obstacle:
            logger.warning("Decoding runs without %s: %s.", words, obstacle)
        else:
            mode, expected = faster, actual
    return mode if mode.compiled or mode.captured else replace(mode, static=False)


def _decode(decoder: Decoder) -> tuple[Tensor, Tensor]:
    """Five steps on given tokens. Returns the hidden states after them, and what each step drew."""
    trunk, drawn = Trunk(list(range(5, 14))), []
    prompts = [Prompt(trunk.tokens, trunk), Prompt([*trunk.tokens, 14, 15], trunk), Prompt([16], Trunk([16]))]

    def step_after(count: int) -> Step:
        ids = list(range(17, 17 + count))
        return decoder.prepare([Row(x, [n], ids, n if count > 1 else None) for n, x in enumerate(prompts)], 1)

    with decoder.decoding(Sampling(8), frozenset(), len(prompts), packs=False):
        decoder.pool.prefill([prompt.tokens for prompt in prompts])
        for count in range(1, 6):
            step = step_after(count)
            step.slots.uniforms.fill_(count / 6)
            # The first step warms the kernels up, the third is captured, and the last two replay it.
            with without_host_reads() if decoder.mode.captured and count == 2 else nullcontext():
                drawn.append(step() if count <= 2 else decoder.runner(step)())
        return step_after(6).hidden()[: len(prompts)].float(), torch.stack(drawn)[:, :, : len(prompts)]
