"""The implementation of the `Runtime` protocol, and the run's mutable state. `api/assembly.py` builds both.

Rollouts happen here: `rollout` calls the generator, which calls back into `sample`, and then has the turns rewarded.

`interfaces/types.py` defines tasks, turns (completions) and groups.
"""

from __future__ import annotations

import copy
import threading
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rlplug.interfaces.benchmarks import Benchmark
from rlplug.interfaces.component import blame, title, vouches
from rlplug.interfaces.episodes import Episode, EpisodeLimits
from rlplug.interfaces.errors import RlplugError, unknown
from rlplug.interfaces.frozen import FrozenModel
from rlplug.interfaces.frozen_copy import FrozenCopy
from rlplug.interfaces.interrupts import poll
from rlplug.interfaces.learners import Critic, Learner, Policy
from rlplug.interfaces.methods import Generator, Reward, TaskSource
from rlplug.interfaces.networks import AdamW, Tokenizer
from rlplug.interfaces.queries import Query
from rlplug.interfaces.runtime import Choose
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import TEACHER, Config, Trainer
from rlplug.interfaces.types import Continuation, Floats, Group, Needs, Prompt, Request, Stop, Task, Turn, turns_of
from rlplug.training.continuations import check_continuation, joined, refuse_fragment
from rlplug.training.episodes import EpisodeRunner
from rlplug.training.learners import GuardedCritic, GuardedLearner, WeightsGuard
from rlplug.training.metrics import Metrics
from rlplug.training.preview import Preview
from rlplug.training.rewarding import reward_groups


class SamplesAhead(Protocol):
    """The part of `pipeline.Pipeline` that the runtime calls. It stands in for that, to avoid a circular import."""

    @property
    def is_selecting(self) -> bool: ...

    def draw(self, count: int, choose: Choose | None) -> list[Task]: ...

    def rollout(self, tasks: Sequence[Task], sample_now: Callable[[Sequence[Task]], list[Group]]) -> list[Group]: ...

    def paused(self) -> AbstractContextManager[None]: ...


@dataclass
class RunState:
    """What the core tracks behind the runtime. Components never see it."""

    step: int = 0
    drawn: int = 0
    """How many training tasks have been drawn."""
    tokens: int = 0
    """How many tokens have been generated for training."""
    stopped: bool = False
    """Whether a component has called `runtime.stop`."""
    policies: dict[str, Policy] = field(default_factory=dict)
    critics: dict[str, Critic] = field(default_factory=dict)
    copies: dict[str, Learner] = field(default_factory=dict)
    """The weights of each `FrozenCopy`, by its folder in a checkpoint. Their optimisers never take a step."""
    originals: dict[str, Learner] = field(default_factory=dict)
    """The policy that each of the `copies` is of."""
    teachers: dict[str, FrozenModel] = field(default_factory=dict)
    """The teachers that have been loaded so far."""
    expected_teachers: list[str] = field(default_factory=list)
    """Those that some component must have asked for by the first update."""
    metrics: Metrics = field(default_factory=Metrics)
    evaluating: str | None = None
    """The name of the evaluation set being sampled, or None during training."""
    seeds_used: Counter[str] = field(default_factory=Counter)
    """How many seeds each task has had since `begin`. The count is part of its next seed."""
    generated: list[Group] = field(default_factory=list)
    """All the groups that this step has rolled out, whether or not the selector kept them."""
    returned: list[Task] = field(default_factory=list)
    """Tasks that were drawn, but whose groups could not train. They are drawn again before any others."""
    pipeline: SamplesAhead | None = None
    """Set once an asynchronous run has begun to sample ahead."""
    in_flight: dict[str, Any] = field(default_factory=dict)
    """For checkpoints, what the pipeline held at the end of the last step."""
    job: int | None = None
    """In a copy under which another thread generates or rewards: the number of the pipeline's job."""
    ended: threading.Event = field(default_factory=threading.Event)
    """Tells those threads that the run is over."""
    guard: WeightsGuard = field(default_factory=WeightsGuard)
    """Keeps components from using the weights, and checkpoints from saving them, in the middle of an update."""
    preview: Preview | None = None
    """Prints the run's first prompt and completion."""
    has_evaluated: bool = False
    tasks_by_prompt: dict[int, Task] = field(default_factory=dict)
    """The latest rollout's tasks by the identity of their prompts, so that `encode(task.prompt)` finds their tools."""

    def learners(self) -> dict[str, Learner]:
        """All policies and critics, by their folders in a checkpoint."""
        learners: dict[str, Learner] = {}
        for name, policy in self.policies.items():
            learners[f"policies/{name}"] = policy
        for name, critic in self.critics.items():
            learners[f"critics/{name}"] = critic
        return learners

    def checkpointed(self) -> dict[str, Learner]:
        """All that have weights in a checkpoint, by their folders there."""
        return self.learners() | self.copies

    def versions(self) -> dict[str, int]:
        """How often the weights of each policy, critic and frozen copy have changed."""
        return {name: learner.version for name, learner in self.checkpointed().items()}

    def is_over(self, trainer: Trainer) -> bool:
        is_out_of_tokens = trainer.token_budget is not None and self.tokens >= trainer.token_budget
        return self.stopped or self.step >= trainer.steps or is_out_of_tokens

    def begin(self, evaluating: str | None = None) -> None:
        """Starts a phase: a step's training, or one evaluation set."""
        self.evaluating = evaluating
        self.seeds_used = Counter()
        self.generated = []
        if self.job is None:
            # Drop the activations that sampling has cached. A resumed run has none, and must compute the same bits.
            for policy in self.policies.values():
                policy.network.drop_activations()


@dataclass(eq=False, repr=False)
class LiveRuntime:
    """The runtime that components get. `interfaces/runtime.py` documents its members."""

    config: Config
    run_dir: Path
    tokenizer: Tokenizer | None
    tasks: Sequence[Task]
    _state: RunState

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def evaluating(self) -> bool:
        return self._state.evaluating is not None

    def rng(self, *key: int | str) -> np.random.Generator:
        if self.config.trainer.max_lag and self._state.job is not None:  # Many calls then have the same step.
            key = (*key, self._state.job)
        return np.random.default_rng(derive(self.config.seed, self.step, self._state.evaluating or "", *key))

    def log(self, name: str, value: float) -> None:
        self._state.metrics.mean(name, value)

    def count(self, name: str, amount: float = 1) -> None:
        self._state.metrics.count(name, amount)

    def stop(self) -> None:
        self._state.stopped = True

    def encode(self, prompt: Prompt, task: Task | None = None) -> list[int]:
        if task is None and isinstance(prompt, str):
            return self._required_tokenizer().encode(prompt)
        task = task or self._state.tasks_by_prompt.get(id(prompt))
        defaults = self.config.task.chat_template_kwargs
        return self._required_tokenizer().encode(prompt, **(task.template_options(defaults) if task else defaults))

    def quote(self, text: str) -> str:
        """Escapes a model's output, so that `encode` makes no special token from its text."""
        return self._required_tokenizer().quote(text)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self._required_tokenizer().decode(ids, special)

    def draw(self, count: int | None = None, choose: Choose | None = None) -> list[Task]:
        if self._state.job is not None:
            raise RlplugError(
                "A generator or a reward draws tasks, which in an asynchronous run only the trainer's thread may do. "
                f"Set {self.config.trainer.synchronous_setting}."
            )
        count = self.config.trainer.prompts_per_step if count is None else count
        pipeline = self._pipeline()
        if pipeline and pipeline.is_selecting:
            return pipeline.draw(count, choose)
        return self.next_tasks(count, choose)

    def next_tasks(self, count: int, choose: Choose | None) -> list[Task]:
        """`draw`, past any pipeline."""
        state = self._state
        again, state.returned = state.returned[:count], state.returned[count:]
        count -= len(again)
        if choose is None:
            state.drawn += count
            return [*again, *self._ordering_source.draw_at(self.tasks, range(state.drawn - count, state.drawn))]
        chosen = choose(count) if count else []
        if len(chosen) != count:
            raise RlplugError(f"The function for runtime.draw was asked for {count} tasks, and chose {len(chosen)}.")
        return [*again, *chosen]

    @cached_property
    def _ordering_source(self) -> TaskSource:
        """A copy of the task source whose order also follows the run's seed. Its split was made without that."""
        source = copy.copy(self.config.task)
        source.seed += self.config.seed
        return source

    def rewards_of(self, task: Task) -> Mapping[str, Reward]:
        return self.config.rewards_of(task, self._state.evaluating)

    def rollout(self, tasks: Sequence[Task]) -> list[Group]:
        if self.evaluating:
            return self.rewarded(self.generate_for_evaluation(tasks))

        pipeline = self._pipeline()
        if pipeline and pipeline.is_selecting:
            groups = pipeline.rollout(tasks, self._rollout_now)
        else:
            groups = self._rollout_now(tasks)
        if self._state.preview:
            self._state.preview.show_first_episode(groups, self.rewards_of)
        self._state.generated += groups
        return groups

    def _rollout_now(self, tasks: Sequence[Task]) -> list[Group]:
        pipeline = self._pipeline()
        with pipeline.paused() if pipeline else nullcontext():  # The worker uses the generator and the rewards too.
            groups = self.generate_for_training(tasks)
            self.reward_for_training(groups)
        return groups

    def _pipeline(self) -> SamplesAhead | None:
        """Only the trainer's runtime has one. Another thread reaches that through a component that has kept it."""
        if self._state.pipeline and not self._state.guard.is_free:
            raise RlplugError(
                "A component samples or draws in another thread, with a runtime that it has kept. Use the one that "
                f"its method is given, or set {self.config.trainer.synchronous_setting}."
            )
        return self._state.pipeline

    def generate_for_training(self, tasks: Sequence[Task]) -> list[Group]:
        groups = self._generate(self.config.generator, tasks)
        if groups and self._needs.greedy:
            return self._with_greedy_episodes(groups)
        return groups

    def reward_for_training(self, groups: list[Group]) -> None:
        self.rewarded(groups)
        greedy = dict.fromkeys(group.greedy for group in groups if group.greedy)  # Groups of one task share theirs.
        if greedy:
            self.rewarded(list(greedy))

    def rollout_with(self, generator: Generator, tasks: Sequence[Task]) -> list[Group]:
        return self.rewarded(self._generate(generator, tasks))

    def generate_for_evaluation(self, tasks: Sequence[Task]) -> list[Group]:
        """Groups for some tasks of the set that is being evaluated, under its options. They are not yet rewarded."""
        name = self._state.evaluating
        assert name is not None
        benchmark = self.config.eval.benchmark(name)
        if benchmark:
            return self._generate(benchmark, tasks)
        generator = self.config.generator
        settings = self.config.eval.of(name)
        temperature = generator.temperature if settings.temperature is None else settings.temperature
        variant = generator.variant(settings.samples, temperature)
        options = self.config.eval.sampling_of(name)
        if not options:
            return self._generate(variant, tasks)

        groups = self._generate(variant.with_sampling(options), tasks)
        for option, value in options.items():
            # Single turns may differ, as when an agent asks for a short reply. But if all have the value of training,
            # the option has not reached the sampler.
            used = {getattr(turn.sampling, option) for turn in turns_of(groups) if turn.sampled}
            if used == {getattr(variant, option)} and value not in used:
                raise RlplugError(
                    f"The {title(generator)} ignored {self.config.eval.key_of(name, option)}={value}, and sampled with "
                    f"{getattr(variant, option)}. It must read self.sampling in generate, or extend with_sampling."
                )
        return groups

    def rewarded(self, groups: list[Group]) -> list[Group]:
        with self._state.metrics.timer("reward"):
            reward_groups(groups, self)
        if not self.evaluating:
            for turn in turns_of(groups):
                self.config.shaping.apply(turn)
        return groups

    def _generate(self, generator: Generator | Benchmark, tasks: Sequence[Task]) -> list[Group]:
        """Generates groups with `generator`, and drops those that are incomplete."""
        self._state.tasks_by_prompt = {id(task.prompt): task for task in tasks}
        tokens_before = self._state.tokens
        self._drop_kv_caches()  # A resumed run has no cached prefixes, and must compute the same bits.
        with blame(generator):
            generated = generator.generate(tasks, self)
        self._drop_kv_caches()
        if not self.evaluating:
            # `sample` has counted its tokens, even those of turns that the generator discarded. But a generator may
            # also return turns that it did not sample, as in a replay. The larger of the two counts holds.
            returned_tokens = sum(len(turn.ids) - turn.stem_length for turn in turns_of(generated))
            self._state.tokens = max(self._state.tokens, tokens_before + returned_tokens)

        groups = [group for group in generated if _is_complete(group)]
        if len(groups) < len(generated):
            self.count("groups/dropped", len(generated) - len(groups))
        for turn in turns_of(groups):
            self._check_turn(turn, generator)
            # `sample` stamps a turn with the policy's count of updates. A turn that the generator built lacks that.
            if turn.version is None and turn.policy in self._state.policies:
                turn.version = self.policy(turn.policy).version
        return groups

    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        seeded = [replace(request, seed=self._next_seed(request.task.id)) for request in requests]
        return self._sample_seeded(seeded)

    def episodes(self, tasks: Sequence[Task]) -> list[Episode]:
        return [Episode(task, number, self._next_seed(f"episode of {task.id}")) for number, task in enumerate(tasks)]

    def play(
        self,
        episodes: Sequence[Episode],
        play: Callable[[Episode], Awaitable[None]],
        limits: EpisodeLimits = EpisodeLimits(),
        around: AbstractAsyncContextManager[object] | None = None,
    ) -> None:
        """Runs the coroutine `play` on each episode, within the context `around`, such as a server's lifetime."""
        with self._state.metrics.timer("episodes"):
            EpisodeRunner(play, limits).run(episodes, self._sample_seeded, around)

    def score(
        self, turns: Sequence[Turn], reference: bool = False, queries: Mapping[Turn, Query] | None = None
    ) -> dict[str, dict[Turn, Floats]]:
        """Computes log-probs and entropy, not rewards. A turn's `Query` asks for more, such as its top-k tokens."""
        scores: dict[str, dict[Turn, Floats]] = {"logprobs": {}, "entropy": {}}
        turns_by_policy = defaultdict(list)
        for turn in turns:
            turns_by_policy[turn.policy].append(turn)
        for name, policy_turns in turns_by_policy.items():
            policy = self.policy(name)
            network = policy.reference if reference else policy.network
            if network is None:
                raise RlplugError(
                    "No reference is loaded. Return Needs(ref_logprobs=True) from the component's needs()."
                )
            for output, values in policy.query(network, policy_turns, queries).items():
                scores.setdefault(output, {}).update(values)
        return scores

    def policy(self, name: str) -> Policy:
        if not self._state.policies:
            raise RlplugError("A component asks for the model, which --regrade does not load. Evaluate the run anew.")
        if name not in self._state.policies:
            raise unknown("policy", name, self._state.policies)
        return self._state.policies[name]

    def teacher(self, name: str = "teacher") -> FrozenModel:
        if name not in self._state.teachers:
            teacher = self.config.teacher_named(name)
            with blame(teacher):
                model = teacher.load(self)
            if teacher.hint:  # The teacher reads each prompt with the hint added, such as the gold answer.
                model.own_prompt = partial(teacher.hinted, runtime=self)
            self._state.teachers[name] = model
        return self._state.teachers[name]

    def refuse_unused_teachers(self) -> None:
        for name in self._state.expected_teachers:
            if name not in self._state.teachers:
                key = name if name == TEACHER else f"teachers.{name}"
                raise RlplugError(
                    f"{key} is set, but no component has asked for it, so the run would learn nothing from it. "
                    f"Set algorithm=distill or algorithm=gkd, or remove {key}. "
                    "A component of your own must call runtime.teacher before the first update, as in setup."
                )

    def frozen_copy(self, name: str, rate: float = 0.0, policy: str | None = None, saved: bool = True) -> FrozenCopy:
        if self.step and saved:
            raise RlplugError("Call runtime.frozen_copy in setup, so that a resumed run restores the copy.")
        config = self.config
        copies = self._state.copies
        folder = f"copies/{name}"
        if folder in copies:
            folder += f"-{len(copies)}"
        original = self.policy(policy or config.generator.policies()[0])
        config.backend.seed(derive(config.weights_seed, "weights"))  # For weights that are random and do not train.
        network = config.model.load_another(config.backend, original.network)
        config.backend.seed(derive(config.seed, "step", self.step))
        assert config.trainer.max_tokens is not None, "the memory plan sets it before any component is set up"
        weights = GuardedLearner(
            network, config.backend, AdamW(), config.trainer.max_tokens, lambda: 0.0, _guard=self._state.guard
        )
        if saved:
            copies[folder] = weights
            self._state.originals[folder] = original
        context_length = self.tokenizer.context_length if self.tokenizer else None
        frozen = FrozenCopy(network, original, context_length, _weights=weights)
        frozen.move_towards_policy(1.0)  # `load_another` may have loaded the starting weights.
        if rate:
            original._after_step.append(partial(frozen.move_towards_policy, rate))
        return frozen

    def critic(self, name: str, settings: AdamW) -> Critic:
        """Builds a new critic on every call. A `name` that is already taken gets a number as a suffix."""
        config = self.config
        critics = self._state.critics
        if name in critics:
            name = f"{name}-{len(critics)}"
        config.backend.seed(derive(config.seed, "critic", name))
        network = config.model.load_critic(config.backend)
        # The memory plan is what `Model.plan_memory` chose to fit the device. `max_tokens` is its micro-batch size.
        assert config.trainer.max_tokens is not None, "the memory plan sets it before any component is set up"
        critics[name] = GuardedCritic(
            network,
            config.backend,
            settings,
            config.trainer.max_tokens,
            lambda: config.trainer.lr_factor(self.step),
            _guard=self._state.guard,
        )
        return critics[name]

    def _with_greedy_episodes(self, groups: Sequence[Group]) -> list[Group]:
        """Gives each group its task's greedy episode. A group is dropped if the sampler fails on that."""
        tasks = {group.task.id: group.task for group in groups}
        generator = self.config.generator.variant(1, 0.0)  # One episode, at temperature 0.
        greedy = {group.task.id: group for group in self._generate(generator, list(tasks.values()))}
        return [replace(group, greedy=greedy[group.task.id]) for group in groups if group.task.id in greedy]

    def _sample_seeded(self, requests: Sequence[Request]) -> list[Turn]:
        """Samples requests that already have their seeds, in one batch for each policy and set of sampling options."""
        requests = [_without_stale_stem(request) for request in requests]
        if self._sampler_top_k and not self.evaluating:
            requests = [_with_top_logprobs(request, self._sampler_top_k) for request in requests]
        batches = defaultdict(list)
        for request in requests:
            if isinstance(request, Continuation):
                check_continuation(request)
            self._check_fits(request)
            batches[request.policy, request.sampling].append(request)
        if self._state.preview:
            set_name = self._state.evaluating
            source_key = f"eval.tasks.{set_name}" if set_name in self.config.eval.tasks else "task"
            self._state.preview.show_first_prompt(source_key, requests)

        sampler = self.config.sampler
        turns: dict[Request, Turn] = {}
        pipeline = self._pipeline()
        with pipeline.paused() if pipeline and not vouches(sampler, "concurrent", "sample") else nullcontext():
            # A sampler with a copy of the weights, such as vLLM, first gets the current ones. No job may read them.
            has_copy = sampler.own_weights or self.config.trainer.asynchronous
            if has_copy and self._state.job is None:
                with blame(sampler), self._state.metrics.timer("refresh"):
                    sampler.refresh(self)
            for batch in batches.values():
                turns |= self._sample_batch(batch)

        for turn in turns.values():
            self._stamp_version(turn)
            self.count("tokens/generated", len(turn.ids))
            if not self.evaluating:
                self._state.tokens += len(turn.ids)
        for request, turn in turns.items():
            if isinstance(request, Continuation):
                turns[request] = joined(request, turn, self._required_tokenizer())
        return [turns[request] for request in requests]

    def _stamp_version(self, turn: Turn) -> None:
        """Sets `version`, and keeps the sampler's `versions` only if they differ."""
        if turn.versions is None:
            turn.version = self.policy(turn.policy).version
            return
        versions = np.asarray(turn.versions, np.int64)
        if versions.shape != (len(turn.ids),):
            raise RlplugError(f"The {title(self.config.sampler)} must give Turn.versions one entry for each token.")
        turn.version = int(versions.min())
        turn.versions = versions if versions.max() > turn.version else None

    @cached_property
    def _needs(self) -> Needs:
        return self.config.needs()

    @property
    def _sampler_top_k(self) -> int:
        return self._needs.sampler_top_k

    def _sample_batch(self, requests: list[Request]) -> dict[Request, Turn]:
        """Retries the requests that the sampler fails on. Those that still fail get a turn with `Stop.FAILED`."""
        sampler = self.config.sampler
        turns = {}
        pending = requests
        for _ in range(1 + sampler.retries):
            poll()
            if self._state.ended.is_set():
                raise RlplugError("The run has ended.")
            with blame(sampler), self._state.metrics.timer("sample"):
                for request, turn in zip(pending, sampler.sample(pending, self), strict=True):
                    if turn is not None:
                        turns[request] = turn
            pending = [request for request in pending if request not in turns]
            if not pending:
                break
        for request in pending:
            turns[request] = request.reply(ids=[], logprobs=[], text="", stop=Stop.FAILED)
        return turns

    def _next_seed(self, name: str) -> int:
        self._state.seeds_used[name] += 1
        job = () if self._state.job is None else (self._state.job,)  # Several jobs of one step may have the same task.
        phase = self._state.evaluating or ""
        return derive(self.config.seed, self.step, phase, name, self._state.seeds_used[name], *job)

    def _required_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RlplugError(f"The {title(self.config.model)} reads no text. Choose components that need none.")
        return self.tokenizer

    def _check_fits(self, request: Request) -> None:
        if self.tokenizer is None:
            return
        prompt_tokens = len(request.prompt_ids) - request.stem_length
        new_tokens = request.sampling.max_new_tokens
        limit = self.tokenizer.context_length
        if prompt_tokens == 0:
            raise RlplugError(f"The prompt of task {request.task.id} is empty.")
        if limit and prompt_tokens + new_tokens > limit:
            set_name = self._state.evaluating
            key = self.config.eval.key_of(set_name, "max_new_tokens") if set_name else "generator.max_new_tokens"
            raise RlplugError(
                f"Task {request.task.id} needs {prompt_tokens} prompt and {new_tokens} new tokens, "
                f"but the model holds {limit}. Lower {key} or shorten the prompt."
            )

    def _check_turn(self, turn: Turn, generator: Generator | Benchmark) -> None:
        expected_logprobs = len(turn.ids) if turn.sampled else 0
        has_logprobs = len(turn.sampler_logprobs) == expected_logprobs and np.isfinite(turn.sampler_logprobs).all()
        if not turn.ids or not has_logprobs:
            raise RlplugError(
                f"The {title(generator)} with the {title(self.config.sampler)} gave a turn of task {turn.task.id} "
                "that has no tokens, or lacks a finite log-prob for each."
            )
        if turn.sampling.processors and turn.processor_states is None:
            raise RlplugError(
                f"The {title(generator)} with the {title(self.config.model)} gave a turn of task {turn.task.id} that "
                "its logits processors did not run on. Use model=causal_lm, or remove generator.processors."
            )
        if self._sampler_top_k and turn.sampled and turn.sampler_top_ids is None and not self.evaluating:
            raise RlplugError(
                f"A component needs the sampler's top {self._sampler_top_k} tokens, which a turn of task "
                f"{turn.task.id} lacks. The {title(generator)} must sample it, with a sampler that reports them."
            )
        if self.tokenizer is not None:
            refuse_fragment(turn, generator, self.tokenizer)

    def _drop_kv_caches(self) -> None:
        if not self.config.sampler.own_weights and self._state.job is None:
            for policy in self._state.policies.values():
                policy.network.drop_kv_cache()


def _without_stale_stem(request: Request) -> Request:
    """A finished turn may be sampled again. Its stem is then in its `ids`, and no longer at the end of its prompt."""
    if isinstance(request, Continuation) or not request.stem_length:
        return request
    return replace(request, stem_length=0, stem_states=())


def _with_top_logprobs(request: Request, count: int) -> Request:
    sampling = replace(request.sampling, top_logprobs=max(count, request.sampling.top_logprobs))
    return replace(request, sampling=sampling)


def _is_complete(group: Group) -> bool:
    return bool(group.turns) and all(turn.stop is not Stop.FAILED for turn in group.turns)
