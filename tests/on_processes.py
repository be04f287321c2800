"""Runs that test_distributed.py takes in one process, and under torchrun: `on_processes.py FOLDER OVERRIDES...`."""

import os
import shutil
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from helpers import TASK, Echo, make_turn, saved_weights
from safetensors.numpy import save_file

import rlplug
from rlplug.builtin.generators.sample import Sample

REPLAY = "generator=replay generator.path={folder}/recorded"
# At these runs' high learning rate, a larger scale would let rounding errors grow from update to update.
LORA = "model.lora.rank=2 model.lora.alpha=8"
BUDGET = "generator.processors=[ban,thinking_budget] generator.processors.thinking_budget.tokens=2"
BUDGET += " generator.processors.thinking_budget.opening=b generator.processors.thinking_budget.closing=z"
SCENARIOS = {
    # The reward ties in some steps for all groups but one, which then fill one process, or not even that.
    "uneven_and_tied": f"{REPLAY} loss.aggregation=token_mean trainer.max_tokens=24",
    "one_turn": f"{REPLAY} advantage=reinforce",
    "critic": f"{REPLAY} algorithm=ppo advantage.critic.eps=1e-3 advantage.kl.target=0.001 loss.entropy_coef=0.1",
    "controller": f"{REPLAY} {LORA} model.lora.layers=1 loss.kl.coef=0.5 loss.kl.target=1e-6 trainer.epochs=2",
    "refill": "selector=informative trainer.eval_every=3 backend.gradient_checkpointing=true",
    "roles": f"algorithm=magrpo generator.policy=per_role {LORA} backend.fast=false",
    "second_optimiser": REPLAY,
    "sgd": f"{REPLAY} trainer.optimizer=sgd trainer.optimizer.momentum=0.9 trainer.lr=0.1",
    "pairs": f"{REPLAY} advantage=none loss=dpo trainer.max_tokens=24",
    "teacher": f"{REPLAY} advantage=none loss=gkd teacher=self teacher.hint=1 trainer.max_tokens=24",
    "top_k": f"{REPLAY} advantage=none loss=gkd loss.top_k=3 teacher=self teacher.hint=1 {LORA}",
    "average": f"{REPLAY} advantage=none loss=gkd teacher=self teacher.hint=1 teacher.weights=ema teacher.rate=0.5",
    "branching": "generator=branching",
    "self_play": "algorithm=self_play trainer.prompts_per_step=2 generator.stop=['1','2','3'] trainer.eval_every=0",
    "majority": "reward=majority generator.stop=['1','2','3'] trainer.eval_every=0",
    "sdpo": f"advantage=sdpo advantage.pass_reward=0.3 teacher.rate=0.5 {LORA}",
    "by_gradient": f"{REPLAY} advantage=otb selector=learnalign selector.size=100 trainer.max_tokens=24",
    "processors": f"{BUDGET} generator.processors.ban.ids=[14,15,16] loss=score_centering loss.kl.coef=0.1",
    "queries": f"{REPLAY} {LORA} model.lora.layers=1 trainer.max_tokens=24",
}
SLOW_SCENARIOS = ("one_turn", "controller", "teacher", "sgd", "roles", "second_optimiser", "pairs", "top_k")
SLOW_SCENARIOS += ("by_gradient", "queries", "processors", "average", "branching", "self_play", "majority", "sdpo")
MUON = "+trainer.optimizer=muon"
IN_16_BITS = [("controller", "bf16", "true"), ("critic", "fp16", "true"), ("uneven_and_tied", "fp16", "false")]
IN_16_BITS += [("average", "bf16", "true")]
DECODED = {
    "scaled_embedding": ("gemma2", ""),
    "nearest": ("gemma2", "backend.rounding=nearest"),
    "adapter": ("gemma2", LORA),
    "experts": ("qwen3_moe", ""),
    "frozen_experts": ("qwen3_moe", f"{LORA} model.router=trained"),
    "hybrid": ("granitemoehybrid", ""),
    "plain": ("gemma2", "backend.fast=false"),
}


def decoded_options(folder, case):
    family, own = DECODED[case]
    return f"model.name={folder}/{family}", *own.split()


@dataclass
class Uneven(Sample):
    def generate(self, tasks, runtime):
        groups = super().generate(tasks, runtime)
        return [rlplug.Group(group.task, group.turns[: 2 + place]) for place, group in enumerate(groups)]


class OftenTied(Echo):
    def score(self, turn):
        return super().score(turn) if int(turn.task.prompt[:-1]) % 3 else 0.5


class OneTurn(rlplug.Selector):
    def weigh(self, groups, runtime):
        return {turn: turn is groups[0].turns[0] for group in groups for turn in group.turns}


class Edits(rlplug.Selector):
    """Scales and perturbs the weights before each rollout."""

    def select(self, runtime):
        with runtime.policy("default").edit_weights() as module:
            for weight in module.parameters():
                weight.data *= 0.9
        runtime.policy("default").map_weights(lambda name, weight, xp: weight + 0.01 * xp.normal(weight.shape, 0))
        return super().select(runtime)


class WarmStart(rlplug.Selector):
    """Takes a step with an optimiser of its own, which must leave the policy's settings and moments alone."""

    def weigh(self, groups, runtime):
        other, xp = runtime.policy("default").with_optimizer(rlplug.AdamW(lr=1e-3, eps=1.0)), runtime.config.backend.xp
        other.update(groups[0].turns, lambda _: lambda outputs: {"loss": -xp.sum(outputs["logprobs"]) / 99}, "test")
        return {}


def squares(logits, logprobs, xp):
    return xp.sum(xp.exp(2 * logprobs), axis=-1)


class Queries(rlplug.Loss):
    """Trains through a function of the logits and two layers, of which the first is frozen. Logs a projection."""

    def prepare(self, groups, runtime):
        turns, policy = [turn for group in groups for turn in group.turns], runtime.policy("default")
        projection = policy.project_gradient(turns, lambda _: lambda outputs: {"loss": outputs["entropy"].sum()}, 7)
        for index, value in enumerate(projection):
            runtime.log(f"projection/{index}", float(value))
        if runtime.config.backend.shards_weights and "RANK" in os.environ:
            with pytest.raises(rlplug.RlplugError, match="cannot be called"):
                policy.network.module(runtime.config.backend.xp.asarray(np.array([[1, 5]])))
        if "RANK" in os.environ:
            with pytest.raises(rlplug.RlplugError, match="top level"):
                runtime.score(turns, queries=dict.fromkeys(turns, rlplug.Query(functions={"f": lambda *_: None})))
        return rlplug.Prepared(queries=dict.fromkeys(turns, rlplug.Query(functions={"f": squares}, layers=(0, 1))))

    def compute(self, inputs, xp):
        product = xp.sum(inputs.outputs["layer_0"] * inputs.outputs["layer_1"], axis=-1)
        return rlplug.LossOutput(inputs.outputs["f"] + product / 100)


class Scores(rlplug.Tracker):
    """Scores one turn, samples one and exports, after a move of the weights that only unbiased rounding shows."""

    @rlplug.hookimpl
    def rlplug_run_start(self, runtime):
        optimizer, file = runtime.policy("default").optimizer, runtime.run_dir / "weights.safetensors"
        runtime.score([turn := make_turn(range(4, 40))])
        network = runtime.policy("default").network
        request = rlplug.Request(TASK, [1, 4, 5], rlplug.Sampling(20), seed=1)
        network.sample_queue([request], 1)  # This leaves a KV cache and gathered weights, which must not be used again.
        optimizer.save(runtime.run_dir)
        save_file({name: x + np.float32(3e-5) for name, x in saved_weights(runtime.run_dir).items()}, file)
        shutil.rmtree(runtime.run_dir / "weights", ignore_errors=True)
        optimizer.load_weights(runtime.run_dir)
        (sampled,) = network.sample_queue([request], 1)
        scores = runtime.score([turn])["logprobs"][turn]
        np.savez(runtime.run_dir / "scores.npz", scored=scores, sampled=sampled.sampler_logprobs)
        if not runtime.config.model.has_adapter:
            (runtime.run_dir / "export").mkdir()
            runtime.config.model.export(network, runtime.run_dir / "export", False, "bfloat16")


def scores_after_moving(folder, run_dir, *overrides):
    options = *overrides, "backend.precision=bf16", "trainer.steps=0"
    rlplug.train(*options, tracker=Scores(), reward=Echo(), run_dir=(path := Path(folder, run_dir)))
    return dict(np.load(path / "scores.npz")) if (path / "scores.npz").exists() else None


@dataclass
class Gradients(rlplug.Tracker):
    """Saves every learner's unclipped gradient before each update, and its weights at the start."""

    seen: dict = field(default_factory=dict, init=False)

    @rlplug.hookimpl
    def rlplug_run_start(self, runtime):
        for name, learner in (runtime._state.policies | runtime._state.critics).items():
            (start := runtime.run_dir / f"start-{runtime.step}" / name).mkdir(parents=True)
            learner.optimizer.save(start)
            learner.optimizer.step = self._recording(name, learner, learner.optimizer.step)

    def _recording(self, name, learner, step):
        def record(*arguments):
            gradients = learner.optimizer.gradients()
            self.seen |= {f"{name}/{learner.version}/{weight}": value for weight, value in gradients.items()}
            step(*arguments)

        return record

    @rlplug.hookimpl
    def rlplug_run_end(self, runtime):
        np.savez(runtime.run_dir / "gradients.npz", **self.seen)


def train(folder, name, run_dir, *overrides):
    own = SCENARIOS[name].format(folder=folder).split()
    # With AdamW's usual epsilon, a gradient that is zero but for rounding would move its weight by a full step.
    shared = "trainer.steps=3", "trainer.eps=1e-3", "trainer.lr=0.01", "trainer.checkpoint_every=2"
    selectors = {"one_turn": OneTurn, "second_optimiser": WarmStart}
    parts = {"reward": OftenTied(noise=0.5)} | ({"selector": selectors[name]()} if name in selectors else {})
    if name == "majority":
        del parts["reward"]
    if name == "queries":
        parts["loss"] = Queries()
    first, later = [x for x in overrides if not x.startswith("+")], [x[1:] for x in overrides if x.startswith("+")]
    return rlplug.train(*first, *shared, *own, *later, tracker=Gradients(), run_dir=Path(folder, run_dir), **parts)


def with_edits(folder, run_dir, *overrides):
    parts = {"selector": Edits(), "reward": Echo(noise=0.5), "run_dir": Path(folder, run_dir)}
    return rlplug.train(*overrides, "trainer.eps=1e-3", **parts)


def train_on_each_process(folder, toy, slow):
    for shard in ("false", "true"):
        for scenario in SCENARIOS:
            if (scenario in SLOW_SCENARIOS) == slow:
                train(folder, scenario, f"{scenario}-{shard}", *toy, f"backend.shard={shard}")
    in_16_bits = IN_16_BITS[1:] if slow else IN_16_BITS[:1]
    for scenario, precision, shard in in_16_bits:
        options = f"backend.shard={shard}", f"backend.precision={precision}"
        train(folder, scenario, f"{scenario}-{precision}-{shard}", *toy, *options)
    if slow:
        for last in ("+trainer.steps=2", "resume=true"):
            train(folder, "sgd", "sgd-resumed", *toy, "backend.shard=true", last)
        for case in DECODED:
            scores_after_moving(folder, f"decoded-{case}", *toy, "backend.shard=true", *decoded_options(folder, case))
        train(folder, "uneven_and_tied", "muon", *toy, MUON)
        for last in ("+trainer.steps=2", "resume=true"):
            train(folder, "average", "average-resumed", *toy, "backend.shard=true", last)
        with_edits(folder, "edited", *toy)
        try:
            with_edits(folder, "edited-shards", *toy, "backend.shard=true")
        except rlplug.RlplugError as error:
            Path(folder, "refusal.txt").write_text(str(error))
        refused = pytest.raises(rlplug.RlplugError, match="router_replay cannot work, since under torchrun")
        with refused if os.environ["RANK"] == "0" else nullcontext():
            train(folder, "refill", "replayed", *toy, "model.router_replay=true")
        return
    for shard in ("false", "true"):
        train(folder, "critic", f"from-one-{shard}", *toy, f"backend.shard={shard}", "resume=true")
        train(folder, "critic", f"for-one-{shard}", *toy, f"backend.shard={shard}", "+trainer.steps=2")
        scores_after_moving(folder, f"scores-{shard}", *toy, f"backend.shard={shard}")


if __name__ == "__main__":
    import on_processes  # A resumed run knows its components by their module's name.

    which, folder, *toy = sys.argv[1:]
    on_processes.train_on_each_process(folder, toy, slow=which == "slow")
