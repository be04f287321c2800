"""Chooses the micro-batch size, activation checkpointing and the KV budget for a job, or refuses the job.

Those choices are the *memory plan*. A `Job` describes a run, and the *KV budget* is the most bytes for its KV cache.
Sampling and the update take turns, so each may use all that the weights leave free. An asynchronous run halves that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from rlplug.backends.memory import estimate
from rlplug.backends.memory.devices import DeviceMemory
from rlplug.backends.memory.estimate import Job
from rlplug.interfaces.errors import RlplugError

SHARE = {"cuda": 0.95, "unified": 0.85, "cpu": 0.75}
"""The share of the free memory to plan with. The rest is for fragmentation, workspaces and other programs."""
MICRO_BATCHES = 16384, 8192, 4096, 2048, 1024, 512
"""The sizes to try, in tokens."""
LARGEST_MICRO_BATCH = {"cuda": 16384, "unified": 4096, "cpu": 2048}
"""By kind of memory. Beyond this size, a micro-batch costs memory and gains little speed."""
STEP = 2**28
"""Budgets are multiples of this many bytes, so that noise in the free memory seldom changes them."""
SUGGESTED_RANK = 16
"""The LoRA rank that a refusal suggests."""


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes, for one process."""

    budget: float
    """The memory that the plan was made for."""
    max_tokens: int
    """The size of a micro-batch, in tokens."""
    recomputes_layers: bool
    """Whether activation checkpointing is on."""
    kv_cache: float
    """The KV budget of each policy."""
    weights: float
    """The weights and the optimiser's state, and in an asynchronous run the sampler's memory."""
    update: float
    """The gradient, and a micro-batch's activations."""
    sampling: float
    """Sampling's temporaries, and as much of the KV cache as the job can fill."""

    @property
    def total(self) -> float:
        return self.weights + max(self.update, self.sampling)


@dataclass(frozen=True)
class MemoryOverrides:
    """What the user has set, which a plan keeps."""

    max_tokens: int | None = None
    recomputes_layers: bool | None = None
    kv_cache: float | None = None


def budget_of(memory: DeviceMemory) -> float:
    budget = SHARE[memory.kind] * memory.free
    return budget if budget < STEP else _round_down(budget)


def _round_down(size: float) -> float:
    return size // STEP * STEP


def make_plan(job: Job, kind: str, budget: float, given: MemoryOverrides = MemoryOverrides()) -> MemoryPlan:
    """Fits the job into `budget` bytes, and keeps what the user has set. `kind` is `DeviceMemory.kind`."""
    weights = estimate.at_rest(job)
    temporaries = estimate.sampling(job)
    room = budget - weights
    # The estimate errs on the high side, so even a job that seems to leave no room gets a cache for two rows.
    least_cache = estimate.kv_cache(job, rows=2) + STEP
    cache_room = room / 2 if job.samples_during_update else room
    kv_cache = given.kv_cache or _round_down(max((cache_room - temporaries) / job.policies, least_cache))
    sampling = temporaries + job.policies * min(kv_cache, estimate.kv_cache(job, job.rows))
    if job.samples_during_update:
        weights += sampling  # The copy's cache is always there. Evaluation's own takes turns with the update.
        room -= temporaries + job.policies * kv_cache
    max_tokens, recomputes = _micro_batch(job, kind, room, given)
    return MemoryPlan(
        budget=budget,
        max_tokens=max_tokens,
        recomputes_layers=recomputes,
        kv_cache=kv_cache,
        weights=weights,
        update=estimate.update(job, max_tokens, recomputes) if job.trains else 0.0,
        sampling=sampling,
    )


def _micro_batch(job: Job, kind: str, room: float, given: MemoryOverrides) -> tuple[int, bool]:
    """The micro-batch's tokens, and whether to checkpoint activations.

    Checkpointing costs a second forward pass, so a smaller micro-batch is tried first.
    """
    sizes = [size for size in MICRO_BATCHES if size <= LARGEST_MICRO_BATCH[kind]]
    if given.max_tokens:
        sizes = [given.max_tokens]
    modes = [False, True] if given.recomputes_layers is None else [given.recomputes_layers]
    if not job.trains:  # Scoring keeps no activations, and so needs no more than checkpointing does.
        return _largest_that_fits(job, sizes, recomputes=True, room=room) or sizes[-1], modes[0]
    for recomputes in modes:
        size = _largest_that_fits(job, sizes, recomputes, room)
        if size:
            return size, recomputes
    return sizes[-1], modes[-1]  # Nothing seems to fit, so the job tries with the least memory.


def _largest_that_fits(job: Job, sizes: list[int], recomputes: bool, room: float) -> int | None:
    for size in sizes:
        if estimate.update(job, size, recomputes) <= room:
            return size
    return None


def refuse_if_too_large(job: Job, memory: DeviceMemory) -> None:
    """Refuses a job whose lower bound exceeds the device, and names a change with which its full estimate fits."""
    needed = estimate.lower_bound(job)
    if needed <= memory.limit:
        return
    fix = "Choose a smaller model, or a device with more memory."
    for change, smaller in _smaller_jobs(job):
        plan = make_plan(smaller, memory.kind, budget_of(memory))
        if plan.total <= plan.budget:
            fix = f"It fits with {change}."
            break
    held = "weights, gradients and optimiser state" if job.trains and not job.lora_rank else "weights"
    raise RlplugError(
        f"This job needs at least {needed / 1e9:.3g} GB for {held}, and the device has "
        f"{memory.limit / 1e9:.3g} GB for it. {fix}"
    )


def _smaller_jobs(job: Job) -> Iterator[tuple[str, Job]]:
    """Overrides that save memory, each with its job, starting with those that alter the results least."""
    could_shard = job.ranks > 1 and job.optimizer.elementwise and not job.bits and not job.shard
    if could_shard:
        yield "backend.shard=true", replace(job, shard=True)
    if not job.trains:  # Evaluation must score the model as it is, so it gets no adapter or quantisation.
        return
    changes = []
    if not job.lora_rank:
        changes.append(f"model.lora.rank={SUGGESTED_RANK}")
        job = replace(job, lora_rank=SUGGESTED_RANK)
        yield changes[0], job
        if could_shard:
            yield f"{changes[0]} backend.shard=true", replace(job, shard=True)
    if job.bits != 4 and not job.model.stored_bits:
        changes.append("model.quantize=4")
        if job.shard:
            changes.append("backend.shard=false")
        yield " ".join(changes), replace(job, bits=4, shard=False)
