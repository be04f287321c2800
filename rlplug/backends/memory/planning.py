"""Makes a run's memory plan from its config, before any weights load: `plan_memory` of the built-in back ends.

The *memory plan* chooses the micro-batch size, activation checkpointing and the size of the KV cache (`plan.py`).
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from rlplug.backends.frameworks import Framework
from rlplug.backends.garbage import make_room_for
from rlplug.backends.hf.hub import model_folder
from rlplug.backends.hf.model_files import read_config
from rlplug.backends.hf.pretrained import Pretrained
from rlplug.backends.memory import estimate
from rlplug.backends.memory.devices import DeviceMemory
from rlplug.backends.memory.estimate import FrozenSize, Job
from rlplug.backends.memory.image_load import image_load
from rlplug.backends.memory.model_size import read_size
from rlplug.backends.memory.plan import MemoryOverrides, MemoryPlan, budget_of, make_plan, refuse_if_too_large
from rlplug.interfaces.component import blame
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.settings import Config

logger = logging.getLogger(__name__)
PROMPT_TOKENS = 512
"""The length of a prompt that a plan assumes besides its images, unless `task.max_prompt_tokens` is set."""
ADAPTER_RANK = 64
"""The rank that a plan assumes of `model.adapter`, in every block."""
SAMPLER_BATCH_SIZE = 256
"""The completions at a time that a plan assumes of a sampler that has no `batch_size`."""


def plan_run(backend: Framework, config: Config, training: bool, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Makes and logs the plan, and has `backend` follow it. Returns the plan as the record that the run stores.

    `backend` is `config.backend`, or a back end that it wraps. `earlier` is a resumed run's record, and else empty.
    """
    model = config.model
    assert isinstance(model, Pretrained)
    _check_precision(backend, model)
    make_room_for(model.folder)
    job = job_of(config, training, backend)
    memory = backend.memory()
    with blame(config.sampler):
        left = 1 - config.sampler.device_share(config, memory.free)
    if backend.memory_gb is None:  # That option says what the trainer itself may use.
        memory = replace(memory, free=left * memory.free, limit=left * memory.limit)
    # A job is refused only if it surely cannot fit. The lower bound may be too high if a subclass of the model loads
    # only some weights, or if a plugin freezes some, so such a job is not refused.
    fits_if_frozen = estimate.lower_bound(replace(job, trains=False)) <= memory.limit
    may_need_less = not model.loads_all_weights or (fits_if_frozen and _may_freeze_weights(config, training))
    if not may_need_less:
        refuse_if_too_large(job, memory)

    budget = budget_of(memory)
    earlier_budget = earlier.get("budget")
    # On a CPU a resumed run keeps its budget, and so its micro-batches and rounding, to go on bit for bit.
    if memory.kind == "cpu" and earlier_budget and earlier_budget <= memory.free:
        budget = earlier_budget
    plan = make_plan(job, memory.kind, budget, _overrides(config, backend))
    logger.info("%s", summary(plan, job, memory))
    if plan.total > memory.free:
        logger.warning("That may be more than is free. To save memory, set model.lora.rank or model.quantize.")
    backend.follow(plan)
    return asdict(plan)


def _check_precision(backend: Framework, model: Pretrained) -> None:
    is_fp16_by_default = backend.precision == "auto" and backend.hardware()["precision"] == "fp16"
    if is_fp16_by_default and read_config(model.folder).get("model_type", "").startswith("gemma"):
        raise RlplugError("This card has no bfloat16, and Gemma overflows float16. Set backend.precision=fp32.")


def _may_freeze_weights(config: Config, training: bool) -> bool:
    """Whether a plugin has a `setup`, in which it may freeze weights, which then need no gradient or moments."""
    for part in config.parts(training).values():
        defined_in = type(part).setup.__module__
        if not defined_in.startswith("rlplug."):
            return True
    return False


def plan_of(config: Config, job: Job, memory: DeviceMemory) -> MemoryPlan:
    """The plan that a new run of `config` would get, for `rlplug doctor`."""
    assert isinstance(config.backend, Framework)
    return make_plan(job, memory.kind, budget_of(memory), _overrides(config, config.backend))


def _overrides(config: Config, backend: Framework) -> MemoryOverrides:
    kv_cache = backend.kv_cache_mb * 2**20 if backend.kv_cache_mb else None
    return MemoryOverrides(config.trainer.max_tokens, backend.gradient_checkpointing, kv_cache)


def job_of(config: Config, training: bool, backend: Framework | None = None) -> Job:
    """What the estimates need to know of a run on `backend`, which is by default the config's."""
    if backend is None:
        assert isinstance(config.backend, Framework)
        backend = config.backend
    model, generator = config.model, config.generator
    assert isinstance(model, Pretrained)
    hardware = backend.hardware()
    on_cpu = hardware["device"] == "cpu"
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    # The config's components, each once, although one may be in two places.
    parts = {id(part): part for part in config.parts(training).values()}.values()

    frozen = []
    for part in parts:
        with blame(part):  # An error in here names the component.
            for frozen_model in part.frozen_models(config):
                if isinstance(frozen_model, Pretrained):
                    frozen.append(FrozenSize(read_size(frozen_model.folder), frozen_model.quantize))
    lora_rank = model.lora.rank
    if model.adapter and not lora_rank:
        lora_rank = ADAPTER_RANK
    rows = 0
    if not config.sampler.own_weights:  # A sampler with its own copy of the weights, such as a server, is not counted.
        rows = getattr(config.sampler, "batch_size", SAMPLER_BATCH_SIZE)
    sampler_copies = len(generator.policies()) if rows and training and config.trainer.asynchronous else 0
    eval_new_tokens = 0
    if config.trainer.eval_every or not training:
        for name in config.evaluation_sets():
            benchmark = config.eval.benchmark(name)
            own = config.eval.of(name).max_new_tokens or (benchmark.max_new_tokens if benchmark else 0)
            eval_new_tokens = max(eval_new_tokens, own)

    size = read_size(model.folder)
    images = image_load(model, config._task_sets)

    job = Job(
        model=size.with_trained_tower() if model.train_vision else size,
        framework=backend.framework,
        on_cpu=on_cpu,
        itemsize=4 if hardware["precision"] == "fp32" else 2,
        fast=backend.fast,
        head_chunk=backend.head_chunk_bytes(on_cpu),
        trains=training and config.trainer.steps > 0,
        optimizer=config.trainer.optimizer,
        lora_rank=lora_rank,
        lora_layers=0 if model.adapter else model.lora.layers,
        bits=model.quantize,
        policies=len(generator.policies()),
        critics=sum(part.needs().critics for part in parts),
        copies=sum(part.needs().frozen_copies for part in parts) + sampler_copies,
        samples_during_update=sampler_copies > 0,
        reference=(training or config.eval.loss) and config.needs().ref_logprobs,
        other_reference=None,
        frozen=tuple(frozen),
        ranks=ranks,
        shard=backend.shards_weights,
        prompt_tokens=config.task.max_prompt_tokens or PROMPT_TOKENS + (images.tokens if images else 0),
        new_tokens=generator.max_new_tokens,
        eval_new_tokens=eval_new_tokens,
        rows=rows,
        has_processors=bool(config.processors()),
        images=images,
        trains_tower=model.train_vision,
    )
    if job.reference and model.reference:
        folder = model_folder(model.reference, "model.reference", with_code=model.trust_remote_code)
        return replace(job, other_reference=read_size(folder))
    return job


def summary(plan: MemoryPlan, job: Job, memory: DeviceMemory) -> str:
    """The plan in one sentence, for the log."""
    sizes = f"Memory plan for {memory.free / 1e9:.1f} GB free: {plan.weights / 1e9:.1f} for weights"
    uses = []
    if job.trains:
        sizes += " and optimiser state"
        checkpointing = "on" if plan.recomputes_layers else "off"
        uses.append(
            f"{plan.update / 1e9:.1f} for the update (micro-batches of {plan.max_tokens:,} tokens, "
            f"activation checkpointing {checkpointing})"
        )
    if job.rows:
        uses.append(f"{plan.sampling / 1e9:.1f} for sampling (KV cache up to {plan.kv_cache / 1e9:.1f})")
    return f"{sizes}, then {' or '.join(uses)}." if uses else f"{sizes}."
