"""Supervised training before the first step. A model that recalls nothing gives PPO nothing to reinforce."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import AdamW, Objective, Policy, RlplugError, Runtime, Sampling, Turn, option
from rlplug_memory.episodes import Script, play, recalled, teach
from rlplug_memory.memory import ShortTermMemory
from rlplug_memory.model import POLICY, WEIGHTS, as_reactive, policy_network

logger = logging.getLogger("rlplug.memory")
FOLDER = "warm_start"


@dataclass(kw_only=True)
class WarmStart:
    """Cross-entropy on the reference answers, through the writes and the reads."""

    steps: int = option(0, at_least=0)
    """At most so many updates."""
    batch_size: int = option(64, at_least=1)
    optimizer: AdamW = field(default_factory=lambda: AdamW(lr=1e-3, weight_decay=0.01))
    until_recall: float | None = option(None, above=0, at_most=1)
    """Ends it once sampled episodes of the training rows reach this recall."""
    check_every: int = option(10, at_least=1)
    check_episodes: int = option(256, at_least=1)

    def run(self, scripts: Sequence[Script], memory: ShortTermMemory, sampling: Sampling, runtime: Runtime) -> None:
        config, network, rng = runtime.config, policy_network(runtime), runtime.rng("warm start")
        # An optimiser of its own, since neither PPO's schedule nor its moments have to do with this loss.
        learner = runtime.policy(POLICY).with_optimizer(self.optimizer)

        def draw(count: int) -> list[Script]:
            return [scripts[index] for index in rng.choice(len(scripts), count, replace=count > len(scripts))]

        logger.info("Warm start: at most %d supervised updates.", self.steps)
        for step in range(1, self.steps + 1):
            measured = {"loss": imitate(learner, teach(draw(self.batch_size), memory.draw(self.batch_size, rng)))}
            if self.until_recall is not None and (step % self.check_every == 0 or step == self.steps):
                initial = memory.draw(self.check_episodes, rng)
                chains = play(draw(self.check_episodes), initial, sampling, runtime.sample)
                measured["recall"] = float(np.mean([recalled(chain[-1]) for chain in chains]))
            reached = self.until_recall is not None and measured.get("recall", 0) >= self.until_recall
            if reached or step % 50 == 0 or step == self.steps:
                logger.info("Warm start, update %d: %s.", step, ", ".join(f"{k} {v:.3f}" for k, v in measured.items()))
            if reached:
                break
        for name, value in (measured | {"steps": step}).items():
            runtime.log(f"warm_start/{name}", value)
        network.copy_embedding_for_rewards()
        (runtime.run_dir / FOLDER).mkdir(exist_ok=True)
        config.model.export(network, runtime.run_dir / FOLDER, adapter=False, dtype="float32")


def imitate(learner: Policy, turns: Sequence[Turn]) -> float:
    """One update on the turns' mean cross-entropy per token."""
    tokens = sum(len(turn.ids) for turn in turns)

    def objective(batch: Sequence[Turn]) -> Objective:
        return lambda outputs: {"loss": -outputs["logprobs"].sum() / tokens}

    return learner.update(turns, objective, "warm start")["loss"]


def load_reference(runtime: Runtime) -> None:
    """KL is measured from where RL began. The core's reference has the weights from before the warm start."""
    reference, file = runtime.policy(POLICY).reference, runtime.run_dir / FOLDER / WEIGHTS
    if reference is not None:
        if not file.is_file():
            raise RlplugError(f"{file} is this run's reference policy, and it is missing. Restore it to resume.")
        as_reactive(reference).load(file)
