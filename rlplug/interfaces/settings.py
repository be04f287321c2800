"""`Config`, which holds all of a run's components, and the sections `trainer` and `eval`, which are not components.

`config/compose.py` builds a `Config` from presets and overrides. Components read it as `runtime.config`.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rlplug.interfaces.benchmarks import Benchmark
from rlplug.interfaces.bounds import option
from rlplug.interfaces.component import Component, blame, components, title, vouches, walk
from rlplug.interfaces.compute import Backend, Model, Sampler, on_first_machine, several_processes
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.methods import Advantage, Generator, Loss, Reward, Selector, TaskSource, Tracker
from rlplug.interfaces.networks import AdamW
from rlplug.interfaces.processors import Processor
from rlplug.interfaces.shaping import Shaping
from rlplug.interfaces.teachers import Teacher
from rlplug.interfaces.types import Needs, Task
from rlplug.interfaces.update_rules import OnlyAdamW, UpdateRule

logger = logging.getLogger(__name__)
Trackers: TypeAlias = Tracker | dict[str, Tracker]
TRAINING_ONLY = ("advantage", "loss", "selector", "tracker", "trainer", "teacher", "teachers")
NEEDED_FOR_EVAL_LOSS = ("advantage", "loss", "teacher", "teachers")
DEFAULT_MAX_TOKENS = 2048
"""`trainer.max_tokens` for a model whose `plan_memory` chooses none, as is the default for a plugin's model."""
TEACHER = "teacher"
HELD_OUT = "held_out"
"""The name of the evaluation set that the training task supplies."""
EVAL_SAMPLING = ("max_new_tokens", "top_p", "top_k")
"""The options of `eval` that reach a generator through `Generator.with_sampling`."""


def training_only(with_loss: bool) -> list[str]:
    """The top-level keys that evaluating a model does not use. `with_loss` is the value of `eval.loss`."""
    if with_loss:
        return [key for key in TRAINING_ONLY if key not in NEEDED_FOR_EVAL_LOSS]
    return list(TRAINING_ONLY)


@dataclass(kw_only=True)
class Trainer(AdamW):
    """The config's `trainer` section: the optimiser's settings, batch sizes, and when to evaluate and save.

    It inherits `lr`, `betas` and the like from `AdamW`, which is also only a class of settings.
    """

    # The options that a resumed run may set differently.
    may_change = (
        "steps",
        "token_budget",
        "max_tokens",
        "eval_every",
        "checkpoint_every",
        "keep_checkpoints",
        "keep_optimizer",
        "best_metric",
        "best_mode",
        "max_logprob_gap",
    )

    steps: int = option(20, at_least=0)
    """The number of rollouts. Each is followed by `epochs` * `minibatches` optimiser updates."""
    token_budget: int | None = option(None, at_least=1)
    """Ends the run early, after the step in which the tokens generated for training reach this number."""
    prompts_per_step: int = option(8, at_least=1)
    """The prompts in a rollout. Each gets `generator.group_size` completions."""
    epochs: int = option(1, at_least=1)
    """Passes over each step's groups."""
    minibatches: int = option(1, at_least=1)
    """Optimiser updates in each pass. A mini-batch holds whole groups."""
    max_tokens: int | None = option(None, at_least=1)
    """The size of a micro-batch in tokens, prompts included. It never changes the gradient.

    By default, the run
    chooses one that fits the device. To limit a completion's length, use `generator.max_new_tokens`.
    """
    max_lag: int = option(0, at_least=0)
    """Above 0, training is asynchronous: sampling goes on during updates.

    This is the most updates that may pass between sampling a token and training on it. Such a run cannot be repeated
    bit for bit.
    """
    overlap: bool = False
    """Samples the next step during this step's update, and still repeats bit for bit. `max_lag` overrides it."""
    warmup_steps: int = option(0, at_least=0)
    """The learning rate rises linearly over this many steps."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after the warm-up. It counts steps, and not optimiser updates."""
    min_lr_ratio: float = option(0.0, at_least=0, at_most=1)
    """The fraction of `lr` that the schedule decays to."""
    eval_every: int = option(10, at_least=0)
    """Steps between evaluations. The run also evaluates at step 0 and at the end. With 0, it never evaluates."""
    checkpoint_every: int = option(10, at_least=0)
    """Steps between checkpoints. The last step is saved too. At 0, only a signal or an error saves one."""
    keep_checkpoints: int = option(2, at_least=1)
    """How many of the latest checkpoints to keep. The best one is kept too."""
    keep_optimizer: Literal["all", "latest"] = "all"
    """Which checkpoints keep the optimiser's state. It is two thirds of their size, and only resuming needs it."""
    best_metric: str | None = None
    """The evaluation metric that chooses the best checkpoint, such as `eval/NAME/reward`.

    By default it is the reward, or else the loss, on the training task's held-out part. Only steps that are both
    evaluated and saved compete.
    """
    best_mode: Literal["min", "max"] | None = None
    """Whether the lowest or the highest `best_metric` is best. By default, the lowest for a loss or a perplexity."""
    max_logprob_gap: float = option(0.1, above=0)
    """The run stops if the sampler's log-probs differ from the trainer's by more than this on average.

    If `loss.mismatch` corrects for the difference, it only warns.
    """
    optimizer: UpdateRule = field(default_factory=OnlyAdamW)
    """The policies' optimiser. A critic always uses AdamW, with its own settings."""

    @property
    def asynchronous(self) -> bool:
        """Whether other threads generate and reward turns while the weights are updated."""
        return self.max_lag > 0 or self.overlap

    @property
    def synchronous_setting(self) -> str:
        """For messages: the override that makes an asynchronous run synchronous."""
        settings = {"trainer.max_lag=0": self.max_lag > 0, "trainer.overlap=false": self.overlap}
        return " ".join(setting for setting, is_needed in settings.items() if is_needed)

    @property
    def updates_per_step(self) -> int:
        return self.epochs * self.minibatches

    def lr_factor(self, step: int) -> float:
        """The schedule's factor on the learning rate. Steps count from 1.

        The decay reaches `min_lr_ratio` one step after the last, so that the last step still learns.
        """
        if step < self.warmup_steps:
            return step / self.warmup_steps
        progress = max(step - 1 - self.warmup_steps, 0) / max(self.steps - self.warmup_steps, 1)
        if self.schedule == "linear":
            decay = 1 - progress
        elif self.schedule == "cosine":
            decay = (1 + math.cos(math.pi * progress)) / 2
        else:
            decay = 1.0
        return self.min_lr_ratio + (1 - self.min_lr_ratio) * decay


@dataclass(kw_only=True)
class EvalSet:
    """`eval.sets.NAME`: options that override those of `eval` for one evaluation set."""

    reward: dict[str, Reward] = field(default_factory=dict)
    samples: int | None = option(None, at_least=1)
    temperature: float | None = option(None, at_least=0, finite=True)
    max_new_tokens: int | None = option(None, at_least=1)
    top_p: float | None = option(None, above=0, at_most=1)
    top_k: int | None = option(None, at_least=0)
    limit: int | None = option(None, at_least=0)
    pass_reward: float | None = None


@dataclass(kw_only=True)
class Eval:
    """The config's `eval` section."""

    tasks: dict[str, TaskSource] = field(default_factory=dict)
    """The evaluation sets by name. By default, the training source's held-out tasks.

    Each is logged under `eval/NAME/`, and `eval/reward` is their mean. A `file` set uses all its rows.
    """
    reward: dict[str, Reward] = field(default_factory=dict)
    """The rewards that score the evaluation. By default, the training rewards."""
    samples: int = option(1, at_least=1)
    """Episodes for each task."""
    temperature: float | None = option(None, at_least=0, finite=True)
    """By default, the generator's."""
    max_new_tokens: int | None = option(None, at_least=1)
    """The limit of each completion. By default, the generator's."""
    top_p: float | None = option(None, above=0, at_most=1)
    """By default, the generator's."""
    top_k: int | None = option(None, at_least=0)
    """By default, the generator's."""
    limit: int = option(128, at_least=0)
    """Tasks per set. 0 takes all, and is the default for `eval.tasks` and `rlplug eval model.name=M`."""
    pass_reward: float | None = None
    """If it is set, pass@k counts an episode as correct when its total reward reaches this value.

    By default, the reward that checks the answer decides.
    """
    subset: Literal["random", "first"] = "random"
    """Which tasks `limit` keeps. The random ones follow the set's own seed, and not the run's."""
    inherit: bool = True
    """Whether a named set without its own system prompt or template takes the training task's."""
    sets: dict[str, EvalSet] = field(default_factory=dict)
    """Options for single sets, by the sets' names.

    A set may have its own `reward`, `samples`, `temperature`, `top_p`, `top_k`, `max_new_tokens`, `limit` and
    `pass_reward`, as in `eval.sets.NAME.samples=8`.
    """
    loss: bool = False
    """Also measures the training loss on each set. If no reward is configured, as in SFT, it measures only that."""

    def of(self, name: str) -> "Eval":
        """The options for the set called `name`, with those of `eval.sets.NAME` applied."""
        overrides = {}
        for key, value in vars(self.sets.get(name, EvalSet())).items():
            if value is not None and value != {}:
                overrides[key] = value
        return replace(self, **overrides)

    def benchmark(self, name: str) -> Benchmark | None:
        """The set called `name`, if it does its own prompting and scoring."""
        source = self.tasks.get(name)
        return source if isinstance(source, Benchmark) else None

    def sampling_of(self, name: str) -> dict[str, Any]:
        """Those of `max_new_tokens`, `top_p` and `top_k` that are set for the set called `name`."""
        settings = self.of(name)
        options = {option: getattr(settings, option) for option in EVAL_SAMPLING}
        return {option: value for option, value in options.items() if value is not None}

    def key_of(self, name: str, option: str) -> str:
        """The config key that decides a sampling option for the set called `name`, for messages."""
        if getattr(self.sets.get(name, EvalSet()), option) is not None:
            return f"eval.sets.{name}.{option}"
        return f"generator.{option}" if getattr(self, option) is None else f"eval.{option}"


@dataclass(kw_only=True)
class Config:
    """A run's whole configuration. Each component in it is a live object."""

    seed: int = option(0, at_least=0)
    """Seeds sampling, new weights and the order of the training tasks. It never changes which tasks are held out."""
    run_dir: Path | None = None
    """The run's folder, by default `runs/DATE_TIME`. A folder that is in use needs `resume=true`."""
    resume: bool = False
    """Continues the run in `run_dir` from its last checkpoint, with its stored config."""
    fork: Path | None = None
    """Another run or checkpoint to continue from in a new folder. Its config applies, unless you override it."""
    algorithm: str | None = None
    """The preset (a YAML file of settings) of a method, such as `grpo`."""
    experiment: str | None = None
    """Presets or YAML files whose settings override the algorithm's. Several are joined by commas."""
    model: Model
    backend: Backend
    """The framework that computes, such as torch or MLX."""
    sampler: Sampler
    """The inference engine, which completes prompts."""
    task: TaskSource
    generator: Generator
    """Decides what to sample for each task, and forms the completions into a group."""
    reward: dict[str, Reward]
    shaping: Shaping = field(default_factory=Shaping)
    """Changes to the total reward in training, such as a length penalty."""
    advantage: Advantage
    loss: Loss
    selector: Selector
    """Chooses the groups that each step trains on."""
    tracker: Trackers
    """Where the run is reported, besides its folder. Several trackers are stored by their labels."""
    trainer: Trainer = field(default_factory=Trainer)
    eval: Eval = field(default_factory=Eval)
    accept_changes: bool = False
    """Resumes, evaluates or exports a run although its model, code or tasks have changed. It is never stored."""
    teacher: Teacher | None = None
    """The frozen model that distillation learns from."""
    teachers: dict[str, Teacher] = field(default_factory=dict)
    """Further frozen models, by the names that components ask for."""

    _first_seed: int | None = field(default=None, init=False, repr=False, compare=False)
    """The seed that a stored run began with. The core sets this."""
    _task_sets: Sequence[Sequence[Task]] = field(default=(), init=False, repr=False, compare=False)
    """The run's tasks, whose images the memory plan leaves room for. The core sets this while the run lasts."""

    @property
    def weights_seed(self) -> int:
        """Seeds a model's random starting weights. It is `seed`, except that a fork keeps its parent's."""
        return self.seed if self._first_seed is None else self._first_seed

    def parts(self, training: bool = True) -> dict[str, Component]:
        """All components by config key, nested ones too. Without `training`, only those that evaluation uses."""
        skipped = [] if training else training_only(self.eval.loss)
        return {key: part for key, part in components(self).items() if key.partition(".")[0] not in skipped}

    def teacher_named(self, name: str) -> Teacher:
        """The config's `teacher`, or one of its `teachers`. Call it in `check` to refuse a run that lacks it."""
        if name == TEACHER and self.teacher is not None:
            return self.teacher
        if name in self.teachers:
            return self.teachers[name]
        if name == TEACHER:
            raise RlplugError("This method needs a teacher. Set teacher.name to a model or a run, or teacher=self.")
        raise RlplugError(f"There is no teacher '{name}'. Add teachers.{name}=local teachers.{name}.name=MODEL.")

    def rewards_of(self, task: Task, evaluating: str | None = None) -> Mapping[str, Reward]:
        """The rewards that score a task in training, or in the evaluation set whose name is `evaluating`.

        The most specific setting holds, and the training rewards are the last resort.
        """
        if evaluating is None:
            return self.task.rewards_of(task) or self.reward
        if self.eval.benchmark(evaluating):  # It scores itself.
            return {}
        set_rewards = self.eval.sets.get(evaluating, EvalSet()).reward
        if evaluating not in self.eval.tasks:
            return set_rewards or self.eval.reward or self.rewards_of(task)
        source_rewards = self.eval.tasks[evaluating].rewards_of(task)
        # `Task.source` here names a part of the evaluation set's mixture. It is cleared, so that the training rewards
        # are not looked up under that name.
        return set_rewards or source_rewards or self.eval.reward or self.rewards_of(replace(task, source=None))

    def evaluation_sets(self) -> list[str]:
        """The names of the evaluation sets, as far as they are known before the data loads."""
        return list(self.eval.tasks) or self.task.held_out_sets() or [HELD_OUT]

    def may_change(self) -> list[str]:
        """The keys that a resumed run may change: how long it runs, on what resources, and how it is reported."""
        keys = ["run_dir", "resume", "accept_changes", "tracker"]
        for path, section in walk(self):
            if section is self:
                continue
            for cls in type(section).__mro__:
                keys += [f"{path}.{name}" for name in vars(cls).get("may_change", ())]
        if self.trainer.overlap and not self.trainer.max_lag:
            # Under overlap, the checkpoints' steps affect the results: the step after one is not sampled ahead.
            keys.remove("trainer.checkpoint_every")
        return keys

    def needs(self) -> Needs:
        """The needs of all the components together."""
        all_needs = [component.needs() for component in self.parts().values()]
        backends = [needs.backend for needs in all_needs if needs.backend]
        return Needs(
            old_logprobs=any(needs.old_logprobs for needs in all_needs),
            ref_logprobs=any(needs.ref_logprobs for needs in all_needs),
            entropy=any(needs.entropy for needs in all_needs),
            greedy=any(needs.greedy for needs in all_needs),
            answers=any(needs.answers for needs in all_needs),
            group_size=max(needs.group_size for needs in all_needs),
            backend=backends[0] if backends else None,
            tied_groups=any(needs.tied_groups for needs in all_needs),
            critics=sum(needs.critics for needs in all_needs),
            sampler_top_k=max(needs.sampler_top_k for needs in all_needs),
            frozen_copies=sum(needs.frozen_copies for needs in all_needs),
        )

    def processors(self) -> list[Processor]:
        """All logits processors: `generator.processors`, and any that another component has among its options."""
        return [part for part in self.parts().values() if isinstance(part, Processor)]

    def check(self, training: bool = True) -> None:
        """Raises `RlplugError` for a combination of options that cannot work. It runs before any model loads."""
        if not on_first_machine():
            return
        self._check_trainer(training)
        self._check_evaluation()
        self._check_benchmarks()
        self._check_sampling()
        for key, component in self.parts(training).items():
            component.config_key = key
            self._check_needs(component)
            with blame(component):
                component.check(self)
        for name in self.evaluation_sets():
            self._check_sampling_of(name)

    def _check_trainer(self, training: bool) -> None:
        trainer = self.trainer
        if trainer.minibatches > trainer.prompts_per_step:
            raise RlplugError("A mini-batch holds whole groups: keep trainer.minibatches within prompts_per_step.")
        if not all(0 <= beta < 1 for beta in trainer.betas):
            raise RlplugError("Each of trainer.betas must be at least 0 and below 1.")
        if trainer.best_metric is not None and not trainer.best_metric.startswith("eval/"):
            raise RlplugError("trainer.best_metric takes a metric of the evaluation, such as eval/NAME/reward.")
        if trainer.best_mode and not trainer.best_metric:
            raise RlplugError("trainer.best_mode needs the metric that it is for. Set trainer.best_metric.")
        if training:
            self.backend.check_optimizer(trainer.optimizer)
        if training and trainer.asynchronous:
            self._check_asynchronous()

    def _check_asynchronous(self) -> None:
        trainer = self.trainer
        key = "trainer.max_lag" if trainer.max_lag else "trainer.overlap"
        is_concurrent = vouches(self.sampler, "concurrent", "sample")
        if trainer.max_lag and not is_concurrent:
            raise RlplugError(
                f"{key} needs a sampler that takes new weights while it samples, which the {title(self.sampler)} does "
                "not. Use sampler=local or sampler=vllm."
            )
        if not (is_concurrent or self.sampler.own_weights):
            raise RlplugError(f"{key} needs a sampler with weights of its own. Use sampler=local or sampler=vllm.")
        if not self.sampler.own_weights:  # It samples in a second thread of this process.
            if several_processes():
                raise RlplugError(f"Under torchrun, {key} needs servers that sample. Use sampler=vllm.")
            if getattr(self.backend, "compile", False) is not False:
                raise RlplugError(
                    f"Under {key} this process samples and trains in two threads, which compilation does not allow. "
                    "Set backend.compile=false, or use sampler=vllm."
                )
        if not self.loss.corrects_mismatch:
            raise RlplugError(f"{key} trains on older samples. Set loss.mismatch.mode=token_truncate.")
        least_lag = 2 * trainer.updates_per_step - 1
        if 0 < trainer.max_lag < least_lag:
            raise RlplugError(
                f"A step takes {trainer.updates_per_step} updates, so what is sampled during one is {least_lag} "
                f"updates old by the end of the next. Raise {key} to {least_lag} or more, or lower "
                "trainer.minibatches or trainer.epochs."
            )

    def _check_evaluation(self) -> None:
        for name, source in self.eval.tasks.items():
            if source.chat_template_kwargs not in ({}, self.task.chat_template_kwargs):
                raise RlplugError(f"task.chat_template_kwargs serves all sets. Remove that of eval.tasks.{name}.")
        if self.eval.loss and self.loss.vanishes:  # Such a loss is 0 at zero advantages, and evaluation has no others.
            raise RlplugError(f"The {title(self.loss)} is 0 without advantages, so set eval.loss=false.")
        set_names = self.evaluation_sets()
        for name in self.eval.sets:
            if name not in set_names:
                raise unknown("evaluation set in eval.sets:", name, set_names)

    def _check_benchmarks(self) -> None:
        for key, part in self.parts().items():
            if not isinstance(part, Benchmark):
                continue
            name = key.removeprefix("eval.tasks.")
            if self.eval.tasks.get(name) is not part:
                raise RlplugError(
                    f"The {title(part)} is a benchmark, which cannot be {key}. Give it as eval.tasks.NAME instead."
                )
            own = self.eval.sets.get(name, EvalSet())
            if part.reward or own.reward or own.pass_reward is not None:
                raise RlplugError(f"The benchmark {key} does its own scoring. Remove its reward and pass_reward.")

    def _check_sampling(self) -> None:
        if "" in self.generator.stop:
            raise RlplugError("generator.stop holds an empty string, which would end every completion. Remove it.")
        if self.sampler.logprobs_mode == "raw" and self.generator.sampling.logprob_temperature != 1:
            raise RlplugError(
                f"The {title(self.sampler)} gives log-probs without temperature. Set generator.temperature=1."
            )
        if self.processors() and not self.sampler.runs_processors:
            raise RlplugError(
                f"The {title(self.sampler)} runs no logits processors. "
                "Use sampler=local, or remove generator.processors."
            )

    def _check_sampling_of(self, name: str) -> None:
        """Has the generator and its processors check an evaluation set's sampling options, as they check their own."""
        options = self.eval.sampling_of(name)
        if not options or self.eval.benchmark(name):
            return
        config = replace(self, generator=self.generator.with_sampling(options))
        try:
            for component in (config.generator, *config.generator.processors.values()):
                with blame(component):
                    component.check(config)
        except RlplugError as error:
            given = ", ".join(f"{self.eval.key_of(name, option)}={value}" for option, value in options.items())
            raise RlplugError(f"In evaluation the generator takes {given}. {error}") from error

    def _check_needs(self, component: Component) -> None:
        needs = component.needs()
        if self.generator.group_size < needs.group_size:
            raise RlplugError(
                f"The {title(component)} compares episodes: set generator.group_size to {needs.group_size} or more."
            )
        if needs.group_size > 1 and self.generator.temperature == 0:
            logger.warning("At generator.temperature=0 a group's completions are alike, and teach nothing.")
        if needs.backend not in (None, self.backend.framework):
            raise RlplugError(f"The {title(component)} runs only with backend={needs.backend}.")
