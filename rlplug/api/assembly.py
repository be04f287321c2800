"""Builds the live parts of a run from its config: data, tokenizer, policies and runtime."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pluggy

from rlplug.api.events import TrackerFaults, event_hooks
from rlplug.api.provenance import ignoring_own_changes
from rlplug.interfaces.component import Component, blame
from rlplug.interfaces.learners import Policy
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import DEFAULT_MAX_TOKENS, Config
from rlplug.runs.changes import first_seed
from rlplug.runs.folder import RunFolder
from rlplug.training.data import Data, EvaluatedTasks, load_data, prepare_data
from rlplug.training.learners import GuardedPolicy
from rlplug.training.pipeline import Pipeline
from rlplug.training.runtime import LiveRuntime, RunState
from rlplug.training.task_images import check_image_readers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    """A run that is loaded and ready for its first step."""

    runtime: LiveRuntime
    state: RunState
    data: Data
    hooks: pluggy.HookRelay
    pipeline: Pipeline
    memory_plan: dict[str, Any]
    """What `Model.plan_memory` chose so that the run fits its device, such as the size of a micro-batch."""


@contextmanager
def assemble(
    config: Config,
    run_dir: Path,
    training: bool = True,
    dry: bool = False,
    earlier: RunFolder | None = None,
    evaluates: EvaluatedTasks = "own",
    raise_tracker_errors: bool = False,
) -> Iterator[Assembly]:
    """Loads a run's data and models, and sets up its components. They are closed on the way out.

    The data comes first, so that a mistake in it shows at once. Without `training`, only what samples and rewards is
    set up, and the training tasks are kept only for a `dry` run. `earlier` is the run that is resumed, forked or
    evaluated.
    """
    config._first_seed = first_seed(earlier.stage()) if earlier else None
    by_identity = {id(part): part for part in config.parts(training).values()}  # One object may fill several keys.
    parts = list(by_identity.values())
    faults = TrackerFaults(raise_tracker_errors)
    hooks = event_hooks(parts, faults)
    with ExitStack() as stack:
        stack.callback(faults.show_repeats)
        stack.enter_context(ignoring_own_changes(config.parts(training)))
        for part in parts:
            stack.callback(faults.guarded(part, part.close))
        data = load_data(config, evaluates, training or dry, earlier)
        hardware = config.backend.hardware()
        with blame(config.model):
            tokenizer = config.model.tokenizer()
        data = prepare_data(data, config, tokenizer, training or dry, earlier, evaluates)
        if tokenizer is not None:
            check_image_readers(config, data.train if training else (), data.evaluation)
        named = (value if isinstance(value, str) else f"{value} {name}" for name, value in hardware.items())
        logger.info("Running on %s.", ", ".join(named))
        earlier_plan = earlier.info()["memory_plan"] if earlier and training else {}
        config._task_sets = [data.train, *data.evaluation.values()]
        stack.callback(setattr, config, "_task_sets", ())
        with blame(config.model):
            plan = config.model.plan_memory(config, training, earlier_plan)
        trainer = config.trainer
        # The user's value is restored at the end, so that a second run of this config makes its plan afresh.
        stack.callback(setattr, trainer, "max_tokens", trainer.max_tokens)
        trainer.max_tokens = trainer.max_tokens or plan.get("max_tokens", DEFAULT_MAX_TOKENS)

        if config.processors():
            config.backend.use_processors(config.processors())
        state = RunState()
        for name in config.generator.policies():
            state.policies[name] = _policy(config, state, training)
        runtime = LiveRuntime(config, run_dir, tokenizer, data.train, state)
        teachers_first = sorted(parts, key=lambda part: part.kind != "teacher")  # Others ask for them in `setup`.
        for part in teachers_first:
            with blame(part):
                part.setup(runtime)
        if training and trainer.steps:  # After `setup`, which may freeze weights.
            for learner in state.learners().values():
                learner.optimizer.allocate_state()
        pipeline = Pipeline(runtime, state)
        stack.callback(pipeline.close)
        yield Assembly(runtime, state, data, hooks, pipeline, plan)


@contextmanager
def assemble_without_weights(
    config: Config, run_dir: Path, data: Data, components: Mapping[str, Component]
) -> Iterator[Assembly]:
    """Loads the tokenizer, and sets up only these components. That is enough to grade stored completions."""
    parts = list({id(part): part for part in components.values()}.values())
    with ExitStack() as stack:
        stack.enter_context(ignoring_own_changes(components))
        for part in config.parts(training=False).values():
            stack.callback(part.close)
        with blame(config.model):
            tokenizer = config.model.tokenizer()
        state = RunState()
        runtime = LiveRuntime(config, run_dir, tokenizer, data.train, state)
        for part in parts:
            with blame(part):
                part.setup(runtime)
        hooks = event_hooks(parts, TrackerFaults())
        yield Assembly(runtime, state, data, hooks, Pipeline(runtime, state), memory_plan={})


def _policy(config: Config, state: RunState, training: bool) -> Policy:
    """Loads one more policy, with its reference model if the run needs one."""
    backend, model, trainer = config.backend, config.model, config.trainer
    reference = None
    assert trainer.max_tokens is not None, "the memory plan has set it"
    with blame(model):
        backend.seed(derive(config.weights_seed, "weights"))
        first = next(iter(state.policies.values()), None)
        network = model.load(backend) if first is None else model.load_another(backend, first.network)
        if (training or config.eval.loss) and config.needs().ref_logprobs:
            backend.seed(derive(config.weights_seed, "weights"))
            reference = model.load_reference(backend, network)
    policy = GuardedPolicy(
        network,
        backend,
        trainer if training else AdamW(),  # The run's optimiser may not exist on an evaluation's back end.
        trainer.max_tokens,
        lambda: trainer.lr_factor(state.step),
        reference,
        _guard=state.guard,
    )
    return policy
