"""The doctor's checks on tiny models, which `report.py` runs. A new fast path adds its check here.

Each check returns figures with their limits, or none if it does not apply to the user's settings.

A fast path is an optimised computation, such as one pass over a prefix that several completions share (the *prefix
tree*). Most checks compare it with `TRUSTED`: the model's own forward pass, in float32 on the CPU. `lab.py` has that,
and `forest()`, the fixed completions to score. In `lab.measure({})` and `lab.loaded({})`, `{}` means the user's
settings unchanged. The *gap* is the distance between the sampler's log-prob of a token and the trainer's.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from safetensors.numpy import load_file, save_file

from rlplug.api import export
from rlplug.backends.language_network import LanguageNetwork
from rlplug.backends.prefix_tree.tree import DEEP
from rlplug.backends.prefix_tree.trunks import SHORTEST_SHARED
from rlplug.backends.projection import projected_parts
from rlplug.backends.rounding import DTYPES, rounded_values
from rlplug.doctor import variants
from rlplug.doctor.lab import (
    SHAPE,
    TRUSTED,
    Lab,
    Measured,
    forest,
    gradients_of,
    logprob_gaps,
    logprobs_of,
    make_turn,
    network_of,
    requests_for,
)
from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.images import Image
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.queries import Query, with_query
from rlplug.interfaces.types import DEFAULT_POLICY, Array, Floats, Sampling, Turn
from rlplug.testing.fixtures import as_vector
from rlplug.testing.tiny import Shape, save_model
from rlplug.training.checkpoints import checkpoints

# Each limit is several times the error of rounding on the tiny model, and far below that of a wrong mask or position.
LOGPROB_LIMIT = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.2}
GRADIENT_LIMIT = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.1}
POLICY_FOLDER = Path("policies", DEFAULT_POLICY)
"""The policy's folder within a checkpoint."""


@dataclass(frozen=True)
class Figure:
    """A measured number, and the limit that it must keep."""

    what: str
    value: float
    limit: float
    at_least: bool = False
    """Whether the limit is a minimum. Otherwise it is a maximum."""

    @property
    def ok(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit


def logprobs(lab: Lab) -> list[Figure]:
    """Tests the prefix tree, its attention kernels and the chunked head."""
    error = _largest(lab.measure({}).logprobs - lab.measure(TRUSTED).logprobs)
    return [Figure("largest error against CPU float32", error, LOGPROB_LIMIT[lab.precision])]


def gradients(lab: Lab) -> list[Figure]:
    """Tests the backward pass and the loss scale, with activation checkpointing and without."""
    expected = lab.measure(TRUSTED).gradients
    as_set = lab.measure({}).gradients
    toggled = lab.measure({"backend.gradient_checkpointing": not lab.backend["gradient_checkpointing"]}).gradients
    limit = GRADIENT_LIMIT[lab.precision]
    return [
        Figure("worst array's relative error", _worst_relative_error(as_set, expected), limit),
        Figure("with the other checkpointing", _worst_relative_error(toggled, expected), limit),
    ]


def sampler(lab: Lab) -> list[Figure]:
    """Tests decoding from shared prefixes, and past the end of a KV page. On a CPU, that includes the C kernel."""
    prompts = _prompts()
    longer_than_a_page = 70 if lab.on_cpu else 270  # A page has at most 32 tokens on a CPU, and else 256.
    with lab.loaded({}) as runtime:
        network = network_of(runtime)
        turns = network.sample(requests_for(prompts, Sampling(max_new_tokens=12, temperature=0.7, top_k=4)))
        network.tokenizer.end_ids = frozenset()  # So that completions reach their full length.
        turns += network.sample(requests_for([prompts[0]] * 2, Sampling(longer_than_a_page)))
        gap = _largest(logprob_gaps(runtime, turns))
    return [Figure("largest gap to the trainer", gap, LOGPROB_LIMIT[lab.precision])]


def later_turns(lab: Lab) -> list[Figure]:
    """Tests continuous batching, several steps between host synchronisations, and the prefix cache of earlier turns."""
    prompts = _prompts()
    gaps = []
    with lab.loaded({"backend.sync_every": 4}) as runtime:
        for depth in range(2):
            requests = requests_for(prompts, Sampling(7), first_seed=99 * depth)  # Each turn has its own seeds.
            turns = network_of(runtime).sample_queue(requests, batch_size=4)
            gaps.append(logprob_gaps(runtime, turns))
            prompts = _follow_ups(turns)
    return [Figure("largest gap to the trainer", _largest(np.concatenate(gaps)), LOGPROB_LIMIT[lab.precision])]


def preemption(lab: Lab) -> list[Figure]:
    """A KV cache so small that sequences are evicted and resumed must sample as an ample one does, over two turns."""
    # A hybrid model mixes attention with recurrent layers. The keys begin the figures' labels.
    models = {"": lab.model, "a hybrid's ": variants.hybrid(lab.model, lab.new_folder())}
    figures = []
    for prefix, model in models.items():
        with lab.loaded({"model.name": str(model)}) as runtime:
            network = network_of(runtime)
            if not network.shares_prompts:  # It does not use the paged KV cache.
                continue
            ample, tight = _sample_with_two_budgets(network)
            preempted = runtime.config.backend.metrics()["sampler/preempted"]
            gap = _largest(logprob_gaps(runtime, tight))
        figures.append(Figure(f"{prefix}preempted rows", preempted, 1, at_least=True))
        figures.append(Figure(f"{prefix}largest gap to the trainer", gap, LOGPROB_LIMIT[lab.precision]))
        if lab.precision == "fp32":  # In 16 bits, rounding alone changes some samples.
            changed = sum(first.ids != second.ids for first, second in zip(ample, tight, strict=True))
            figures.append(Figure(f"{prefix}changed samples", changed, 0))
    return figures


def _sample_with_two_budgets(network: LanguageNetwork) -> tuple[list[Turn], list[Turn]]:
    """The same requests under the run's own KV budget, and under one that only just holds their longest sequence."""
    network.tokenizer.end_ids = frozenset()  # So that completions reach their full length.
    prompts = [[5, 6, 7], [5, 6, 7], [8, 9], [8, 9]]
    batch_size = len(prompts)
    network.sample(requests_for(prompts[:1], Sampling(1)))  # The cache's sizes are known only once it has sampled.
    footprint = network.cache_footprint()
    # Each sequence grows from one page to three. With so small a top k, rounding hardly ever changes a sample.
    sampling = Sampling(2 * footprint.page_size + 2, top_k=4)

    first_requests = requests_for(prompts, sampling)
    first_turns = network.sample_queue(first_requests, batch_size)
    second_requests = requests_for(_follow_ups(first_turns), sampling, first_seed=9)
    second_turns = network.sample_queue(second_requests, batch_size)
    ample = first_turns + second_turns

    network.drop_kv_cache()
    pages = footprint.pages_for(max(len(ids) for ids in _follow_ups(second_turns)))
    # Room for the pages of the longest sequence and, in a hybrid model, for a few recurrent states.
    network.options.kv_cache_mb = (pages * footprint.page_bytes + 6 * footprint.state_bytes) / 2**20
    tight = network.sample_queue(first_requests, batch_size) + network.sample_queue(second_requests, batch_size)
    return ample, tight


def graphs(lab: Lab) -> list[Figure]:
    """Tests compiled blocks, CUDA graphs and FlexAttention, or `mx.compile`. A graph must see updated weights."""
    requests = requests_for(_prompts(), Sampling(6))
    with lab.loaded({}) as runtime:
        network = network_of(runtime)
        network.sample(requests)
        if network.refused_graphs() is None:  # `backend.compile` is off.
            return []
        gradients_of(runtime, forest())
        runtime.policy(DEFAULT_POLICY).optimizer.step(lr=1e-3, gradient_scale=1.0)
        gap = _largest(logprob_gaps(runtime, network.sample(requests)))
        return [
            Figure("speed-ups that failed their self-check; see the warnings", network.refused_graphs() or 0, 0),
            Figure("sampler's gap after an update", gap, LOGPROB_LIMIT[lab.precision]),
        ]


def processors(lab: Lab) -> list[Figure]:
    """Tests logits processors and the sampler's top k, in decoding's graphs and in the trainer's chunks."""
    texts = ["".join(letters) for letters in product("abcy", repeat=3)]
    chain = {"choice": {"type": "choice", "texts": texts}, "ban": {"type": "ban", "tokens": ["y"]}}
    changes = {"generator.processors": chain, "generator.max_new_tokens": 6, "backend.sync_every": 4}
    with lab.loaded(changes) as runtime:
        sampling = replace(runtime.config.generator.sampling, temperature=0.8, top_logprobs=2)
        turns = network_of(runtime).sample_queue(requests_for(_prompts(), sampling), batch_size=4)
        gap = _largest(logprob_gaps(runtime, turns))
        queries = {turn: Query(candidates=turn.sampler_top_ids) for turn in turns}
        scored = runtime.score(turns, queries=queries)["candidate_logprobs"]
        top_gap = max(_largest(np.exp(scored[turn]) - np.exp(turn.details()["sampler_top_logprobs"])) for turn in turns)
        in_chunks = gradients_of(runtime, turns)
    with lab.loaded(changes | TRUSTED | {"backend.head_chunk_mb": 1000}) as runtime:
        at_once = gradients_of(runtime, turns)
    return [
        Figure("completions that were ruled out", sum(turn.text not in texts or "y" in turn.text for turn in turns), 0),
        Figure("largest gap to the trainer", gap, LOGPROB_LIMIT[lab.precision]),
        Figure("in the top tokens' probabilities", top_gap, LOGPROB_LIMIT[lab.precision]),
        Figure("the gradient's relative error", _overall_error(in_chunks, at_once), GRADIENT_LIMIT[lab.precision]),
    ]


def long_prompt(lab: Lab) -> list[Figure]:
    """Tests long prefixes that pass through the model once for several micro-batches, one nested in another."""
    turns = forest(extra_shared_tokens=SHORTEST_SHARED)[:5]
    model = _model_for_long_turns(lab, turns)
    error = _gradient_error(lab, model, turns, max_tokens=1)  # Each turn is a micro-batch.
    return [Figure("worst gradient's relative error", error, GRADIENT_LIMIT[lab.precision])]


def deep_tree(lab: Lab) -> list[Figure]:
    """Tests the attention of long contexts, which is recomputed in the backward pass."""
    # A token's depth is the number of tokens that it attends to.
    # One long turn lifts the tree's mean depth above the threshold. The short turns beside it take the same kernel,
    # and a wrong mask shows far more clearly in them, where each key matters.
    # A sequence's mean depth is half its length. The 256 further tokens make up for the short turns.
    long_ids = np.random.default_rng(1).integers(1, 200, 2 * _depth_of_recomputation(lab) + 256).tolist()
    turns = [*forest(), make_turn(long_ids[:-8], long_ids[-8:])]
    model = _model_for_long_turns(lab, turns)
    error = _gradient_error(lab, model, turns, max_tokens=len(long_ids) + 512)  # The whole tree is one micro-batch.
    return [Figure("worst gradient's relative error", error, GRADIENT_LIMIT[lab.precision])]


def _depth_of_recomputation(lab: Lab) -> int:
    """The mean depth of a tree's tokens above which this back end recomputes attention."""
    if lab.backend["type"] == "mlx" and lab.on_cpu:
        from rlplug.backends.mlx.trees import DEEP_ON_A_CPU

        return DEEP_ON_A_CPU
    return DEEP


def _model_for_long_turns(lab: Lab, turns: Sequence[Turn]) -> Path:
    """On a CPU, whose kernels do not depend on the heads' size, it is narrower, to save time."""
    shape = replace(SHAPE, context=max(len(turn.prompt_ids) + len(turn.ids) for turn in turns))
    if lab.on_cpu:
        shape = replace(shape, width=32)
    return save_model(lab.new_folder() / "model", shape=shape)


def _gradient_error(lab: Lab, model: Path, turns: Sequence[Turn], max_tokens: int) -> float:
    with lab.loaded({"model.name": str(model)}) as runtime:
        actual = gradients_of(runtime, turns, max_tokens)
    with lab.loaded({"model.name": str(model), **TRUSTED}) as runtime:
        expected = gradients_of(runtime, turns, max_tokens)
    return _worst_relative_error(actual, expected)


def rounding(lab: Lab) -> list[Figure]:
    """A tiny change of the float32 weights must reach the 16-bit policy, rounded as `backends/rounding.py` does."""
    if lab.precision == "fp32" or lab.backend["rounding"] == "nearest":
        return []
    rng = np.random.default_rng(0)
    initial = load_file(lab.model / "model.safetensors")
    moved = {}
    rounded = {}
    for name, weight in initial.items():
        # Each weight moves by 0.01%. Neighbouring values of float16 are at least 0.05% apart.
        factors = 1 + 1e-4 * rng.choice([-1, 1], weight.shape)
        moved[name] = weight * factors.astype(np.float32)
        rounded[name] = rounded_values(name, moved[name], DTYPES[lab.precision], "unbiased")
    with lab.loaded({}) as runtime:

        def logprobs_with(weights: dict[str, Floats]) -> Floats:
            folder = lab.new_folder()
            save_file(weights, folder / "weights.safetensors")
            runtime.policy(DEFAULT_POLICY).optimizer.load_weights(folder)
            return logprobs_of(runtime, forest())

        before = logprobs_with(initial)
        after = logprobs_with(moved)
        expected = logprobs_with(rounded)
    return [
        Figure("effect of a small step", _largest(after - before), 1e-4, at_least=True),
        Figure("error against NumPy's rounding", _largest(after - expected), 1e-5),
    ]


class Letters(Reward):
    """The share of a completion's two tokens that are lower-case letters."""

    def score(self, turn: Turn) -> float:
        return sum("a" <= character <= "z" for character in turn.text) / 2


def learning(lab: Lab) -> list[Figure]:
    """Twenty steps must raise a toy task's reward."""
    model = save_model(lab.folder / "learner", shape=Shape(in_16_bits=True))
    settings = {
        "model.name": str(model),
        "reward": {"letters": Letters()},
        "generator.group_size": 16,
        "generator.max_new_tokens": 2,
        "trainer.steps": 20,
        "trainer.lr": 1e-2,
    }
    rewards = lab.train(settings).series("reward/mean")
    gain = fmean(rewards[-3:]) - fmean(rewards[:3])  # The last three steps against the first three.
    return [Figure("gain in a toy task's reward", gain, 0.4, at_least=True)]


def resume(lab: Lab) -> list[Figure]:
    """Resuming from the second checkpoint must repeat the third step."""
    # `lab.trained` has taken three steps. `checkpoints` gives their folders, by step.
    original = checkpoints(lab.trained.run_dir)
    run_dir = shutil.copytree(lab.trained.run_dir, lab.new_folder() / "run")
    shutil.rmtree(checkpoints(run_dir)[3])
    # The copy is marked as finished, so it resumes only if it is given a further step.
    lab.train({"run_dir": run_dir, "resume": True, "trainer.steps": 4, "trainer.checkpoint_every": 1})
    before = _weights_in(original[2])
    expected = _weights_in(original[3])
    resumed = _weights_in(checkpoints(run_dir)[3])
    error = _relative_error(resumed - before, expected - before)
    limit = 0.0 if lab.on_cpu else 0.05  # A GPU adds gradients up in no fixed order.
    return [Figure("relative error of the next step", error, limit)]


def _weights_in(checkpoint: Path) -> Floats:
    return as_vector(load_file(checkpoint / POLICY_FOLDER / "weights.safetensors"))


def lora(lab: Lab) -> list[Figure]:
    """Tests a trained adapter, on a quantised base if the user's model has one, and the merge of that adapter."""
    quantized = {"model.quantize": lab.quantize}
    run = lab.train({"model.lora.rank": 4, "trainer.steps": 2, "trainer.checkpoint_every": 2, **quantized})
    adapter = export(run.run_dir, lab.new_folder(), adapter=True, dtype="float32")
    merged = export(run.run_dir, lab.new_folder(), dtype="float32")
    adapted = {"model.adapter": str(adapter), **quantized}
    actual = lab.measure(adapted)
    expected = lab.measure(adapted | TRUSTED)
    with lab.loaded({"model.name": str(merged), **TRUSTED}) as runtime:
        merge_error = _largest(logprobs_of(runtime, forest()) - expected.logprobs)
    logprob_error = _largest(actual.logprobs - expected.logprobs)
    gradient_error = _worst_relative_error(actual.gradients, expected.gradients)
    return [
        Figure("largest error of log-probs", logprob_error, LOGPROB_LIMIT[lab.precision]),
        Figure("worst gradient", gradient_error, GRADIENT_LIMIT[lab.precision]),
        Figure("error after merging", merge_error, LOGPROB_LIMIT["fp32"]),
    ]


def frozen_blocks(lab: Lab) -> list[Figure]:
    """On MLX, training reuses the sampler's output of the blocks below an adapter. The gradient must not change."""
    if lab.backend["type"] != "mlx" or not lab.backend["fast"] or lab.backend["kept_kv_mb"] == 0:
        return []
    with lab.loaded({"model.lora.rank": 4, "model.lora.layers": 1}) as runtime:
        network = network_of(runtime)
        turns = network.sample_queue(requests_for(_prompts(), Sampling(5)), batch_size=4)
        reused = gradients_of(runtime, turns)
        runtime.policy(DEFAULT_POLICY).optimizer.clear()
        network.drop_activations()
        recomputed = gradients_of(runtime, turns)
    return [
        Figure("training passes that skipped the frozen blocks", network.shortened_passes, 1, at_least=True),
        Figure("the gradient's relative error", _overall_error(reused, recomputed), GRADIENT_LIMIT[lab.precision]),
    ]


def exported(lab: Lab) -> list[Figure]:
    """An export in the run's precision must give the log-probs of its checkpoint."""
    run_dir = lab.trained.run_dir
    model = export(run_dir, lab.new_folder(), dtype=DTYPES[lab.precision])  # type: ignore[arg-type]
    with lab.loaded({"model.name": str(model)}) as runtime:
        from_export = logprobs_of(runtime, forest())
        runtime.policy(DEFAULT_POLICY).optimizer.load_weights(checkpoints(run_dir)[3] / POLICY_FOLDER)
        from_checkpoint = logprobs_of(runtime, forest())
    # With rounding=nearest, torch computes with float32 norms and embeddings, which a 16-bit export cannot hold.
    limit = LOGPROB_LIMIT[lab.precision] if lab.backend["rounding"] == "nearest" else 1e-5
    return [Figure("error against the checkpoint", _largest(from_export - from_checkpoint), limit)]


def experts(lab: Lab) -> list[Figure]:
    """Tests the grouped matmuls of a mixture of experts, in full fine-tuning and under an adapter."""
    model = variants.mixture(lab.model, lab.new_folder())
    adapted = {"model.name": str(model), "model.lora.rank": 4}
    error = _overall_error(lab.measure(adapted).gradients, lab.measure(adapted | TRUSTED).gradients)
    figures = _compare_with_trusted(lab, model)
    figures.append(Figure("an adapter's gradient", error, GRADIENT_LIMIT[lab.precision]))
    return figures


def router_replay(lab: Lab) -> list[Figure]:
    """With `model.router_replay`, tokens must keep the sampler's experts even after the weights have moved."""
    if not lab.backend["fast"]:
        return []
    model = variants.mixture(lab.model, lab.new_folder(), chosen=2)
    requests = requests_for([[5, 6, 7], [8, 9], [10]], Sampling(12))
    mismatch = {}
    for replay in (False, True):
        with lab.loaded({"model.name": str(model), "model.router_replay": replay}) as runtime:
            optimizer = runtime.policy(DEFAULT_POLICY).optimizer
            turns = network_of(runtime).sample_queue(requests, batch_size=4)
            gradients_of(runtime, forest())
            optimizer.step(lr=1e-2, gradient_scale=1.0)
            optimizer.clear()
            gradients = gradients_of(runtime, turns)
            mismatch[replay] = runtime.config.backend.metrics()["routing/mismatch"]
    of_router = float(np.linalg.norm(gradients["model.layers.0.mlp.gate.weight"]))
    return [
        Figure("share of changed routes without replay", mismatch[False], 0.1, at_least=True),
        Figure("with replay", mismatch[True], 0),
        Figure("norm of the router's gradient", of_router, 1e-6, at_least=True),
    ]


def hybrid(lab: Lab) -> list[Figure]:
    """Tests linear attention, whose recurrent state is copied wherever the prefix tree branches."""
    return _compare_with_trusted(lab, variants.hybrid(lab.model, lab.new_folder()))


def _compare_with_trusted(lab: Lab, model: Path) -> list[Figure]:
    expected = lab.measure({"model.name": str(model), **TRUSTED})
    with lab.loaded({"model.name": str(model)}) as runtime:
        network = network_of(runtime)
        logprob_error = _largest(logprobs_of(runtime, forest()) - expected.logprobs)
        gap = _largest(logprob_gaps(runtime, network.sample(requests_for(_prompts(), Sampling(4)))))
        gradient_error = _overall_error(gradients_of(runtime, forest()), expected.gradients)
    return [
        # Both are 1 or 0: with `backend.fast`, prompts must be shared.
        Figure("sampling on the fast path", network.shares_prompts, lab.backend["fast"], at_least=True),
        Figure("largest error of log-probs", logprob_error, LOGPROB_LIMIT[lab.precision]),
        Figure("largest gap of the sampler", gap, LOGPROB_LIMIT[lab.precision]),
        Figure("the gradient's relative error", gradient_error, GRADIENT_LIMIT[lab.precision]),
    ]


def images(lab: Lab) -> list[Figure]:
    """Tests a vision tower, and the rotary positions that images shift. On MLX it needs mlx-vlm."""
    if lab.backend["type"] == "mlx" and find_spec("mlx_vlm") is None:
        return []
    model = {"model.name": str(variants.with_tower(lab.model, lab.new_folder()))}
    trained = model | {"model.train_vision": True}
    with lab.loaded(trained | TRUSTED) as runtime:
        prompts = _prompts_with_images(network_of(runtime))
        turns = [make_turn(prompt, ids) for prompt in prompts for ids in ([5, 6, 7], [8, 9])]
        expected = Measured(logprobs_of(runtime, turns), gradients_of(runtime, turns))
    with lab.loaded(model) as runtime:
        network = network_of(runtime)
        logprob_error = _largest(logprobs_of(runtime, turns) - expected.logprobs)
        gap = _largest(logprob_gaps(runtime, network.sample(requests_for(prompts, Sampling(4)))))
    with lab.loaded(trained) as runtime:
        gradient_error = _overall_error(gradients_of(runtime, turns), expected.gradients)
    return [
        Figure("on the fast path", network.shares_prefixes, lab.backend["fast"], at_least=True),
        Figure("largest error of log-probs", logprob_error, LOGPROB_LIMIT[lab.precision]),
        Figure("largest gap of the sampler", gap, LOGPROB_LIMIT[lab.precision]),
        Figure("the gradient's relative error", gradient_error, GRADIENT_LIMIT[lab.precision]),
    ]


def _prompts_with_images(network: LanguageNetwork) -> list[list[int]]:
    """Two prompts differ only in an image's pixels, one has two images, and one none."""
    import PIL.Image

    rng = np.random.default_rng(0)
    noise = [rng.integers(0, 256, (*size, 3), np.uint8) for size in [(16, 32), (16, 32), (24, 16)]]
    wide, twin, tall = (network.tokenizer.images.ids(Image.of(PIL.Image.fromarray(pixels))) for pixels in noise)
    return [[3, *wide, 4], [3, *twin, 4], [3, *wide, 4, *tall, 5], [3, 4]]


def teacher(lab: Lab) -> list[Figure]:
    """Tests the divergence from a frozen model's whole distributions, which is computed in chunks of tokens."""
    model = save_model(lab.folder / "teacher", shape=replace(SHAPE, width=64, heads=1))

    def divergence_gradients(changes: Mapping[str, object]) -> dict[str, Floats]:
        with lab.loaded({"teacher.name": str(model), **changes}) as runtime:
            turns = []
            for turn, scores in runtime.teacher().score(forest(), distributions=True).items():
                turns.append(with_query(turn, Query(target=scores.distributions, beta=0.5)))
            return gradients_of(runtime, turns, output="divergence")

    in_chunks = divergence_gradients({})
    at_once = divergence_gradients({**TRUSTED, "backend.head_chunk_mb": 1000})  # One chunk holds all the tokens.
    return [Figure("the gradient's relative error", _overall_error(in_chunks, at_once), GRADIENT_LIMIT[lab.precision])]


def queries(lab: Lab) -> list[Figure]:
    """Tests a plugin's function of all the logits, which is computed in chunks of tokens, and a block's states."""

    def entropy_of(logits: Array, logprobs: Array, xp: ArrayNamespace) -> Array:
        return -xp.sum(xp.exp(logprobs) * logprobs, axis=-1)

    query = Query(functions={"own_entropy": entropy_of}, layers=[0])

    def measure(changes: Mapping[str, object], output: str) -> tuple[Floats, dict[str, Floats]]:
        with lab.loaded(changes) as runtime:
            turns = forest()
            states = runtime.score(turns, queries=dict.fromkeys(turns, query))["layer_0"]
            gradients = gradients_of(runtime, [with_query(turn, query) for turn in turns], output=output)
        return np.concatenate([states[turn] for turn in turns]), gradients

    states, gradients = measure({}, "own_entropy")
    expected_states, expected_gradients = measure(TRUSTED, "entropy")
    limit = GRADIENT_LIMIT[lab.precision]
    return [
        Figure("a function's gradient", _overall_error(gradients, expected_gradients), limit),
        Figure("relative error of a block's states", _relative_error(states, expected_states), limit),
    ]


def projection(lab: Lab) -> list[Figure]:
    """A gradient's random projection on the device must equal NumPy's."""
    size, seed = 1000, 0
    with lab.loaded({}) as runtime:
        gradients = gradients_of(runtime, forest())
        actual = runtime.policy(DEFAULT_POLICY).optimizer.project_gradient(size, seed)
    expected = np.zeros(size)
    for name, gradient in gradients.items():
        expected += sum(projected_parts(name, gradient.ravel(), size, seed, _NumPy(np)))
    return [Figure("relative error against NumPy", _relative_error(actual, expected), 1e-4)]


class _NumPy(ArrayNamespace):
    def asarray(self, values: Array) -> Array:
        return values

    def stop_gradient(self, x: Array) -> Array:
        return x

    def sum(self, x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
        return np.sum(x, axis, keepdims=keepdims)


CHECKS: dict[str, Callable[[Lab], list[Figure]]] = {
    "logprobs": logprobs,
    "gradients": gradients,
    "sampler": sampler,
    "later_turns": later_turns,
    "preemption": preemption,
    "graphs": graphs,
    "processors": processors,
    "long_prompt": long_prompt,
    "rounding": rounding,
    "learning": learning,
    "resume": resume,
    "lora": lora,
    "frozen_blocks": frozen_blocks,
    "export": exported,
    "experts": experts,
    "router_replay": router_replay,
    "hybrid": hybrid,
    "images": images,
    "deep_tree": deep_tree,
    "teacher": teacher,
    "queries": queries,
    "projection": projection,
}


def _prompts() -> list[list[int]]:
    return [turn.prompt_ids for turn in forest()]


def _follow_ups(turns: Sequence[Turn]) -> list[list[int]]:
    """For each turn, the prompt of the next: its prompt, its completion and one more, arbitrary token."""
    return [[*turn.prompt_ids, *turn.ids, 9] for turn in turns]


def _largest(errors: Floats) -> float:
    return float(np.abs(errors).max())


def _relative_error(actual: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _overall_error(actual: Mapping[str, Floats], expected: Mapping[str, Floats]) -> float:
    """The relative error of all arrays taken together, for gradients in which some arrays are tiny or zero."""
    return _relative_error(as_vector(actual), as_vector(expected))


def _worst_relative_error(actual: Mapping[str, Floats], expected: Mapping[str, Floats]) -> float:
    errors = [_relative_error(actual[name], expected[name]) for name in expected]
    return float(np.max(errors))  # Unlike Python's max, NumPy's keeps a NaN.
