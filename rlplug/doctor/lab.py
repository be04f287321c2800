"""What the checks run on: tiny models under the user's back end, and the same in CPU float32 on the plain path."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from rlplug.api import configure, train
from rlplug.api.assembly import assemble
from rlplug.interfaces.learners import accumulate
from rlplug.interfaces.networks import Objective
from rlplug.interfaces.types import DEFAULT_POLICY, Array, Floats, Request, Sampling, Stop, Task, Turn
from rlplug.runs.result import Result
from rlplug.testing.bench import Noise
from rlplug.testing.tiny import Shape, save_model
from rlplug.training.runtime import LiveRuntime

SHAPE = Shape(width=128, layers=2, heads=2, kv_heads=1, in_16_bits=True)
"""Heads of 64 that share their keys, as in real models, so that a GPU takes the same fused kernels."""
TRUSTED = {"backend.device": "cpu", "backend.precision": "fp32", "backend.fast": False}
TASK = Task("probe", "")


@dataclass(frozen=True)
class Measured:
    logprobs: Floats
    gradients: dict[str, Floats]


@dataclass
class Lab:
    folder: Path
    backend: Mapping[str, Any]
    """The user's section of the config."""
    precision: str
    """What `backend.precision` comes to on this device."""
    on_cpu: bool
    quantize: int
    _measured: dict[str, Measured] = field(default_factory=dict)

    @cached_property
    def model(self) -> Path:
        return save_model(self.folder / "model", shape=SHAPE)

    @cached_property
    def trained(self) -> Result:
        """Three steps of all weights, each with its checkpoint."""
        return self.train({"trainer.steps": 3, "trainer.checkpoint_every": 1})

    def settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "backend": dict(self.backend),
            "backend.head_chunk_mb": 0.05,  # So that the vocabulary has several chunks.
            "model.name": str(self.model),
            "task.largest": 5,
            "reward": {"noise": Noise()},
            "generator.group_size": 4,
            "generator.max_new_tokens": 4,
            "trainer.prompts_per_step": 2,
            "trainer.lr": 1e-3,
            "trainer.eval_every": 0,
            "trainer.keep_checkpoints": 9,
            **changes,
        }

    def new_folder(self) -> Path:
        return Path(mkdtemp(dir=self.folder))

    def train(self, changes: Mapping[str, Any]) -> Result:
        return train(**self.settings({"run_dir": self.new_folder(), **changes}))

    @contextmanager
    def loaded(self, changes: Mapping[str, Any]) -> Iterator[LiveRuntime]:
        """MLX has one device at a time, so finish with one runtime before loading the next."""
        with assemble(configure(**self.settings(changes)), self.new_folder()) as parts:
            yield parts.runtime

    def measure(self, changes: Mapping[str, Any]) -> Measured:
        """The log-probs of `forest`, and the gradient of a loss on them."""
        if (key := repr(changes)) not in self._measured:
            with self.loaded(changes) as runtime:
                self._measured[key] = Measured(logprobs_of(runtime, forest()), gradients_of(runtime, forest()))
        return self._measured[key]


def forest() -> list[Turn]:
    """Turns of unequal lengths that share a system prompt, prompts and first tokens."""
    rng = np.random.default_rng(0)

    def tokens(fewest: int, most: int) -> list[int]:
        return list(rng.integers(1, 200, rng.integers(fewest, most + 1)).tolist())

    system, turns = tokens(30, 30), []
    for _ in range(3):
        request, opening = Request(TASK, system + tokens(3, 25), Sampling(temperature=0.8)), tokens(2, 2)
        for ids in (opening + tokens(1, 20), opening + tokens(1, 20), tokens(1, 20)):
            turns.append(request.reply(ids, np.zeros(len(ids)), "", Stop.END))
    return turns


def logprobs_of(runtime: LiveRuntime, turns: Sequence[Turn]) -> Floats:
    scores = runtime.score(turns)["logprobs"]
    return np.concatenate([scores[turn] for turn in turns])


def gradients_of(
    runtime: LiveRuntime, turns: Sequence[Turn], max_tokens: int = 160, output: str = "logprobs"
) -> dict[str, Floats]:
    """Accumulated over two or more micro-batches, and left in the optimiser."""
    policy, xp, tokens = runtime.policy(DEFAULT_POLICY), runtime.config.backend.xp, sum(len(t.ids) for t in turns)

    def objective(batch: Sequence[Turn]) -> Objective:
        advantages = xp.asarray(np.sin(np.concatenate([turn.ids for turn in batch])))

        def loss(outputs: Mapping[str, Array]) -> dict[str, Array]:
            return {
                "loss": xp.sum(advantages * outputs[output] + 0.1 * (output == "logprobs") * outputs["entropy"])
                / tokens
            }

        return loss

    accumulate(policy.optimizer, policy.network.split(turns, max_tokens), objective)
    return policy.optimizer.gradients()


def sampler_gap(runtime: LiveRuntime, requests: Sequence[Request]) -> Floats:
    """For each sampled token, how far the sampler's log-prob is from the trainer's."""
    turns = runtime.policy(DEFAULT_POLICY).network.sample(requests)
    return np.abs(np.concatenate([turn.sampler_logprobs for turn in turns]) - logprobs_of(runtime, turns))
