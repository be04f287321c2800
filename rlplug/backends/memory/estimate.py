"""Estimates the device memory that a job needs in one process, in bytes, for `plan.py`.

`lower_bound` decides whether a job is refused. All the other estimates err on the high side. A figure that is called
an *allowance* is a rough one, and counts no particular arrays. docs/performance.md compares the totals with measured
peaks.

`ModelSize.count` is a model's number of parameters, and `in_blocks` the number in its transformer blocks' matrices.

A trained weight is float32. In 16-bit precision it also has a *working copy*, the rounded values that the model
computes with. *Moments* are the optimiser's arrays for a weight, of which AdamW has 2.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rlplug.backends.feature_cache import KEPT_BYTES
from rlplug.backends.lora import is_in_tower
from rlplug.backends.memory.image_load import ImageLoad
from rlplug.backends.memory.model_size import ModelSize, Weight
from rlplug.backends.prefix_tree.tree import DEEP
from rlplug.backends.scheduler import PREFILL_TOKENS
from rlplug.backends.update_rules import SGD, Muon
from rlplug.interfaces.update_rules import UpdateRule

FLOAT32 = 4
"""The bytes in a float32."""
ADAMW_MOMENTS = 2
LOGIT_COPIES = 5
"""An allowance for how many float32 arrays of the logits' size exist at a time, in a decode step or the head."""
BACKWARD_FACTOR = 2
"""An allowance: a layer's backward pass holds this many times what the layer saves, for values and gradients."""
FEATURE_COPIES = 3
"""How many copies of its images' features a pass holds while it puts them in order."""
RECURRENT_BYTES = 160
"""An unmeasured allowance for what a recurrent layer saves without a fused kernel, for each token and unit of width."""


@dataclass(frozen=True)
class FrozenSize:
    """A model that only scores or samples."""

    size: ModelSize
    bits: int = 0
    """The bits that it is quantised to at load; 0 for none."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that the estimates need to know of a run."""

    model: ModelSize
    framework: str
    on_cpu: bool
    itemsize: int
    """Bytes in a number of the type that matmuls compute in."""
    fast: bool
    """`backend.fast`."""
    head_chunk: float
    """Bytes of logits that exist at a time."""
    trains: bool
    optimizer: UpdateRule
    lora_rank: int
    lora_layers: int
    """How many of the last blocks are adapted; 0 for all."""
    bits: int
    """`model.quantize`."""
    policies: int
    critics: int
    copies: int
    """Frozen copies of a policy, which have its float32 weights and working copy, but no moments."""
    reference: bool
    """Whether the run needs a reference model, for KL."""
    other_reference: ModelSize | None
    """`model.reference`, which takes the place of the starting policy."""
    frozen: tuple[FrozenSize, ...]
    """Teachers and judges. They load only if a component asks for them."""
    ranks: int
    """The number of processes."""
    shard: bool
    """Whether the `ranks` processes each hold a part of the weights, and not a copy."""
    prompt_tokens: int
    new_tokens: int
    """The limit of a completion that trains."""
    eval_new_tokens: int = 0
    """The highest limit that an evaluation set has of its own. Only sampling holds such completions."""
    rows: int
    """Completions that one process decodes at a time. 0 if a server samples."""
    samples_during_update: bool = False
    """Whether a copy of each policy samples in a second thread, so that its KV cache cannot take turns for memory."""
    has_processors: bool = False
    """Whether sampling runs logits processors."""
    images: ImageLoad | None = None
    """None if the tasks have no image. `prompt_tokens` includes theirs."""
    trains_tower: bool = False
    """Whether the vision tower trains. Its weights are then among those of `model`."""

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def longest_sampled(self) -> int:
        return self.prompt_tokens + max(self.new_tokens, self.eval_new_tokens)

    @property
    def shards(self) -> int:
        return self.ranks if self.shard else 1


def lower_bound(job: Job) -> float:
    """The weights that are sure to load, with the gradient and moments of full training."""
    total = 0.0
    if job.lora_rank:
        total += _frozen_weights(job, job.model, job.bits) * _base_copies(job)
    else:
        # A shard's working copy depends on `backend.rounding`, so a lower bound cannot count it.
        working_copy = 2 if job.itemsize == 2 and job.shards == 1 else 0
        total += (FLOAT32 + working_copy) * job.model.count * (job.policies + job.copies)
        total += FLOAT32 * job.model.count * job.critics
        if job.trains:
            gradient = job.model.count  # Only one network has a gradient at a time.
            policy_moments = _moment_count(job.optimizer, job.model.weights, unknown=0)
            critic_moments = ADAMW_MOMENTS * job.model.in_blocks  # A critic has no vocabulary head to train.
            total += FLOAT32 * (gradient + policy_moments * job.policies + critic_moments * job.critics)
    return (total + _references(job)) / job.shards


def at_rest(job: Job) -> float:
    """What stays on the device between steps: the weights of all networks, and the optimisers' moments."""
    trained = _trained_weights(job)
    count = sum(weight.count for weight in trained)
    if job.itemsize == FLOAT32:
        working_copy = 0
    elif job.shards == 1:
        working_copy = 2
    else:
        # FSDP gathers from the float32 shards, so they hold the rounded values, and the unrounded ones are set aside.
        working_copy = FLOAT32
    total = (FLOAT32 + working_copy) * float(count) * (job.policies + job.copies + job.critics)
    if job.trains:
        policy_moments = _moment_count(job.optimizer, trained, unknown=ADAMW_MOMENTS)
        total += FLOAT32 * (policy_moments * job.policies + ADAMW_MOMENTS * count * job.critics)
    if job.lora_rank:
        base = _frozen_weights(job, job.model, job.bits) + _frozen_overhead(job, job.model, job.bits)
        total += base * _base_copies(job)
        if job.reference:
            # The reference is a copy of the starting adapter, which is swapped into the policy to score. Meanwhile a
            # second copy holds the policy's adapter.
            total += 2 * FLOAT32 * count * job.policies
    elif job.reference and job.model.active_experts:
        # Frozen experts compute with other kernels, so KL would not start at 0. The reference therefore loads as a
        # trained model does. This adds what that takes beyond the frozen model which `_references` counts.
        total += (FLOAT32 + working_copy - job.itemsize) * count * job.policies
    total += _references(job)
    for each in job.frozen:
        total += _frozen_weights(job, each.size, each.bits) + _frozen_overhead(job, each.size, each.bits)
    total = total / job.shards + _frozen_towers(job)
    if job.has_processors and job.framework == "torch" and not job.on_cpu:
        # Their CUDA graphs go on through the head, and keep its temporaries' memory during the update.
        total += LOGIT_COPIES * FLOAT32 * job.rows * job.model.vocabulary * job.policies
    return total


def update(job: Job, max_tokens: int, recompute: bool) -> float:
    """What an update adds to `at_rest`: one network's gradient, and a micro-batch's activations.

    `max_tokens` is the micro-batch's size, and `recompute` says whether activation checkpointing is on.
    """
    model = job.model
    trained = _trained_weights(job)
    count = sum(weight.count for weight in trained)
    gradient = FLOAT32 * count / job.shards
    if job.framework == "mlx":
        gradient += job.itemsize * count  # A micro-batch's gradient exists whole before it is accumulated.
    elif not job.lora_rank:
        # torch accumulates one weight's gradient at a time, and a tied embedding has two.
        gradient += 2 * FLOAT32 * max(weight.count for weight in trained)
    if job.shards > 1:
        gradient += _gathered_for_update(job)

    # A micro-batch may exceed `max_tokens`, since a sequence is never cut. `pack_turns` also lets it exceed its longest
    # sequence by a quarter of `max_tokens`, so that completions can share a long prompt. With a short prompt there is
    # little to share, so the allowance for that slack is at most the prompt's length.
    slack = min(max_tokens // 4, job.prompt_tokens)
    tokens = max(max_tokens, job.longest + slack)
    trained_layers = model.layers
    if job.lora_rank and job.lora_layers:
        trained_layers = min(job.lora_layers, model.layers)
    if recompute:
        saved_per_layer = float(FLOAT32 * model.width)  # Only the layer's input.
    else:
        saved_per_layer = _activations(job, recomputes_cheap_ops=job.fast and job.framework == "torch")
    logits = float(FLOAT32 * tokens * model.vocabulary)
    if job.fast:
        logits = min(logits, job.head_chunk)
    # The head's temporaries and those of one layer's backward pass never exist together.
    temporaries = max(tokens * BACKWARD_FACTOR * _activations(job), LOGIT_COPIES * logits)
    return gradient + tokens * trained_layers * saved_per_layer + temporaries + _images(job, tokens, job.trains_tower)


def _gathered_for_update(job: Job) -> float:
    """A rank gathers the embedding, the head and two blocks whole. Each gets room for its weights and its gradient."""
    model = job.model
    return 2 * FLOAT32 * (model.count - model.in_blocks + 2 * model.in_blocks / model.layers)


def sampling(job: Job) -> float:
    """What sampling adds to `at_rest`, besides the KV cache."""
    if not job.rows:
        return 0.0
    model = job.model
    total = LOGIT_COPIES * FLOAT32 * job.rows * model.vocabulary + PREFILL_TOKENS * _activations(job)
    total += _images(job, max(PREFILL_TOKENS, job.prompt_tokens), with_gradient=False)
    if job.shards > 1:
        # Each rank holds all the weights of each policy, and one more weight in float32 while that is gathered.
        whole = _frozen_weights(job, model, bits=0) + _frozen_overhead(replace(job, shard=False), model, bits=0)
        if job.lora_rank:
            whole += job.itemsize * sum(weight.count for weight in _trained_weights(job))
        total += whole * job.policies + FLOAT32 * max(weight.count for weight in model.weights)
        total += _gathered_for_update(job)  # On CUDA, FSDP's own streams keep that memory cached.
    if job.on_cpu and job.fast and job.framework == "torch":
        total += job.itemsize * model.count  # The copy that is laid out for the CPU's kernels.
    return total


def kv_cache(job: Job, rows: int) -> float:
    """The KV cache and recurrent states of `rows` sequences of the greatest length."""
    model = job.model
    itemsize = FLOAT32 if job.on_cpu and job.framework == "torch" else job.itemsize
    keys_and_values = 2 * (model.layers - model.recurrent_layers) * model.key_width * itemsize * job.longest_sampled
    expansion, state_size = 2, 128  # Mamba-2's usual sizes stand for those of every recurrent layer.
    states = model.recurrent_layers * FLOAT32 * expansion * model.width * state_size
    return float(rows * (keys_and_values + states))


def _frozen_towers(job: Job) -> float:
    """The towers that load with the first image, which are never sharded, and the features that they keep."""
    if job.images is None:
        return 0.0
    models = [each.size for each in job.frozen]
    if job.other_reference:
        models.append(job.other_reference)
    if not job.trains_tower:  # The policy, its reference and its critics share one.
        models.append(job.model)
    total = 0.0
    for model in models:
        for weight in model.tower.weights:
            is_linear = len(weight.shape) == 2
            total += weight.count * (job.itemsize if is_linear else FLOAT32)
    shares_host_memory = job.on_cpu or job.framework == "mlx"
    return total + KEPT_BYTES if shares_host_memory else total


def _images(job: Job, tokens: int, with_gradient: bool) -> float:
    """What images add to a pass of so many tokens, at worst: their features, and the tower's activations."""
    if job.images is None:
        return 0.0
    tower = job.model.tower
    features = FEATURE_COPIES * FLOAT32 * tower.outputs * job.model.width * tokens
    # An allowance for one block's arrays. The tower takes one image at a time.
    block = job.images.patches * (8 * FLOAT32 * tower.width + 4 * job.itemsize * tower.mlp_width)
    if not with_gradient:
        return features + block
    # Its blocks are recomputed, so each keeps only its input. The pixels and the projector count as four more.
    patches = job.images.patches * tokens / job.images.tokens
    return features + BACKWARD_FACTOR * block + patches * (tower.layers + 4) * FLOAT32 * tower.width


def _activations(job: Job, recomputes_cheap_ops: bool = False) -> float:
    """What one layer saves for the backward pass, for each token. The cheap ops are the norms and the MLP's gating."""
    model = job.model

    def arrays(width: int, float32: int = 0, matmul_type: int = 0) -> int:
        """The bytes of so many vectors of this width in float32, and so many in the type that matmuls compute in."""
        return (float32 * FLOAT32 + matmul_type * job.itemsize) * width

    # The norms of queries and of keys each save their input and its normalised form, in float32.
    total = arrays(model.query_width, float32=2, matmul_type=2)  # Also the queries, and attention's output.
    total += arrays(model.key_width, float32=2, matmul_type=4)  # Also the keys and values, and room for a copy of each.
    if recomputes_cheap_ops and not model.active_experts:
        total += arrays(model.width, float32=2, matmul_type=2)  # The input and the output of the block's two norms.
        total += arrays(model.mlp_width, matmul_type=2)  # The outputs of the gate and up projections.
    else:
        # The block's two norms each save two arrays, and autocast casts an input for each of q, k, v, gate and up.
        total += arrays(model.width, float32=4, matmul_type=5)
        total += arrays(model.mlp_width, matmul_type=4)  # Gate, up, the gate's activation, and the product.
    if job.lora_rank:
        total += arrays(model.mlp_width, matmul_type=2)  # An adapted MLP does not recompute its gating.
    if job.framework == "mlx" and not job.on_cpu:
        # Metal has no fused backward pass, so each head keeps a float32 score for each key. Scores are recomputed
        # instead once the tokens' mean position passes `DEEP`, which it does in a sequence of twice that length.
        total += FLOAT32 * model.heads * min(job.longest, 2 * DEEP)
    # An unmeasured allowance for a token's input to each of its experts, and for their outputs.
    total += model.active_experts * arrays(model.width, float32=1, matmul_type=2)
    # The result is for a mean layer, so it counts the share of the layers that are recurrent.
    return total + RECURRENT_BYTES * model.width * model.recurrent_layers / model.layers


def _trained_weights(job: Job) -> list[Weight]:
    """All the model's weights, or one matrix with the size of A and B together for each adapted one."""
    if not job.lora_rank:
        return list(job.model.weights)
    first = job.model.layers - job.lora_layers if job.lora_layers else 0
    # A is [rank, inputs] and B [outputs, rank], so together they have (inputs + outputs) * rank weights.
    adapters = []
    for weight in job.model.weights:
        is_tower_matrix = is_in_tower(weight.name) and len(weight.shape) == 2
        if is_tower_matrix or (weight.is_block_matrix and (weight.block or 0) >= first):
            rows = math.prod(weight.shape[:-2]) * sum(weight.shape[-2:])
            adapters.append(Weight(weight.name, (rows, job.lora_rank), weight.block))
    return adapters


def _moment_count(rule: UpdateRule, weights: Iterable[Weight], unknown: int) -> int:
    """The numbers in all the moments of these weights."""
    return sum(_moments(rule, weight, unknown) * weight.count for weight in weights)


def _moments(rule: UpdateRule, weight: Weight, unknown: int) -> int:
    """How many float32 arrays of optimiser state a weight has. `unknown` is the count for a plugin's rule."""
    if not rule.takes(weight.name, weight.shape):
        return ADAMW_MOMENTS  # AdamW updates this weight.
    if isinstance(rule, SGD):
        return 1 if rule.momentum else 0
    return 1 if isinstance(rule, Muon) else unknown


def _base_copies(job: Job) -> int:
    """Copies of an adapter's base model. Policies share one unless it is sharded, and each critic has its own."""
    of_policies = job.policies + job.copies if job.shards > 1 else 1
    return of_policies + job.critics


def _references(job: Job) -> float:
    """The frozen models that KL is measured from. An adapter's reference shares the policy's base."""
    if not job.reference:
        return 0.0
    if job.other_reference:
        return job.policies * _frozen_weights(job, job.other_reference, job.bits)
    if job.lora_rank:
        return 0.0
    return job.policies * _frozen_weights(job, job.model, bits=0)


def _frozen_weights(job: Job, model: ModelSize, bits: int) -> float:
    """The least that a frozen model takes, if it is quantised to `bits` at load."""
    is_dequantised = job.framework == "torch" and model.quant_method in ("mxfp4", "fp8")
    stored_bits = 0 if is_dequantised else model.stored_bits
    bits = stored_bits or bits
    size_in_blocks = bits / 8 if bits else job.itemsize
    # mlx-lm's quantised files also have the embedding and the head quantised.
    size_outside = stored_bits / 8 if stored_bits and job.framework == "mlx" else job.itemsize
    return size_in_blocks * model.in_blocks + size_outside * (model.count - model.in_blocks)


def _frozen_overhead(job: Job, model: ModelSize, bits: int) -> float:
    """What a frozen model may take beyond `_frozen_weights`: quantisation's scales, and weights that stay float32."""
    is_quantised = model.stored_bits or 0 < bits < 16  # A float32 reward model is given as 32 bits, and has no scales.
    # A scale and a bias of 16 bits each for every 64 weights come to 1/16 of a byte for each weight.
    scales = model.in_blocks / 16 if is_quantised else 0
    in_float32 = 0
    for weight in model.weights:
        if weight.is_block_matrix:
            continue
        is_embedding_or_head = weight.shape == (model.vocabulary, model.width)
        # In one process, a frozen embedding or head is stored in the matmuls' type. In a shard, float32 is allowed for.
        if is_embedding_or_head and job.shards == 1:
            continue
        in_float32 += weight.count
    return scales + (FLOAT32 - job.itemsize) * in_float32
