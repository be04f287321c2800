"""Asynchronous training: tasks are generated and rewarded ahead of the step that trains on them.

The selector still runs once a step, on the trainer's thread. Its `runtime.draw` gets tasks whose groups are finished,
and its `runtime.rollout` of those tasks gets the groups at once. Each such task is a *job*, which is

1. *admitted* by a draw, if it can be expected to train within the lag;
2. *generated*, in a thread of its own if the generator is `concurrent`, and otherwise with its batch;
3. *batched* with others that have finished, and *rewarded* with them. One worker thread does that, so a reward never
   runs twice at a time, and gets as many turns as in a synchronous step;
4. *ready*, until a draw takes it.

A finished job may overtake an unfinished one, but by one step at most. Then the batch waits for it, since dropping it
would favour short completions.

`trainer.overlap` is one step ahead, with whole batches, and with the weights changing only between them. So it repeats.
"""

import copy
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from rlplug.interfaces.component import Component, blame, title, vouches
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.interrupts import in_background, poll
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.runtime import Choose
from rlplug.interfaces.types import Group, Task, turns_of
from rlplug.training.balance import Balance, Cause
from rlplug.training.jobs import Job, deal, restored_jobs
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime, RunState

logger = logging.getLogger(__name__)
REMEMBERED_STEPS = 5
"""A step is expected to take as many tasks as the least of so many earlier ones did. Too many would go stale."""
SECONDS_TO_UNWIND = 10
"""How long a run that is ending waits for the worker, before it closes the components that the worker uses."""


class Pipeline:
    """In a synchronous run it does nothing. Its public methods are for the trainer's thread."""

    def __init__(self, runtime: LiveRuntime, state: RunState) -> None:
        config = runtime.config
        self._runtime = runtime
        self._state = state
        self._trainer = config.trainer
        self._in_lockstep = not config.trainer.max_lag
        self._by_task = not self._in_lockstep and vouches(config.generator, "concurrent", "generate")
        self._has_stateful_parts = any(_is_stateful(part) for part in config.parts().values())
        rewards = [part for part in config.parts().values() if isinstance(part, Reward)]
        self._trainer_rewards = any(reward.needs_main_thread for reward in rewards)
        self.balance = Balance()

        self._changed = threading.Condition()
        """Guards the fields from here to the blank line, and the jobs."""
        self._unbatched: list[Job] = []
        self._batch: list[Job] = []
        self._ready: deque[Job] = deque()
        self._admitted = 0
        self._batch_size = 1
        self._pauses = 0
        self._error: BaseException | None = None
        self._is_working = False
        """Whether the worker is at its batch. One that it has failed on stays in `_batch`, for the checkpoint."""
        self._is_rewarding = False
        self._batch_awaits_trainer = False

        self._has_started = False
        self._published: dict[str, int] = {}
        """The version of each policy that the sampler has."""
        self._updates_a_step = config.trainer.updates_per_step
        self._demands: deque[int] = deque(maxlen=REMEMBERED_STEPS)
        self._selection: _Selection | None = None
        self._last_versions: dict[str, int] = {}
        self._has_warned = False

    @contextmanager
    def selecting(self) -> Iterator[None]:
        """Surrounds the selector, whose draws and rollouts then come from here."""
        if not self._trainer.asynchronous:
            yield
            return
        self._count_updates()
        self._publish()
        if not self._has_started:
            self._start()
        selection = self._selection = _Selection()
        try:
            yield
        finally:
            self._selection = None
        self._demands.append(selection.used)
        for job in selection.drawn:
            self._account_for(job)
            self._state.metrics.count("groups/unused", len(job.groups or ()))
        if selection.drawn:
            self._warn_of_selector("draws tasks that it does not roll out, and their completions are wasted")
        self.balance.end_step(self._state.metrics)

    def end_step(self) -> None:
        """Under `trainer.overlap`, waits for the next step's groups, so that this counts in the step's time."""
        if self._has_started and self._in_lockstep:
            with self.paused():
                pass

    @contextmanager
    def between_steps(self, evaluates: bool) -> Iterator[None]:
        """Surrounds a step's evaluation, hooks and checkpoint, and sets `RunState.in_flight` for the last.

        The worker goes on meanwhile, unless any of those uses a generator or a reward too.
        """
        if not self._has_started:
            yield
            return
        must_pause = self._in_lockstep or evaluates or self._has_stateful_parts
        with self.paused() if must_pause else nullcontext():
            with self._changed:
                jobs = [job.saved for job in (*self._ready, *self._batch, *self._unbatched)]
                self._state.in_flight = {"jobs": jobs, "admitted": self._admitted, "demands": list(self._demands)}
            with self.balance.sampling() if evaluates else nullcontext():
                yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within it the worker is idle, so that this thread may use the generator and the rewards."""
        guard = self._state.guard
        with self._changed:
            if self._in_lockstep and not self._pauses:  # Whether the worker had begun must not depend on timing.
                self._wait_until(lambda: not self._unbatched or self._error is not None)
            self._pauses += 1
        owner = guard.owner
        try:
            with self._changed:
                self._wait_until(lambda: not self._is_working and not self._batch_awaits_trainer)
            guard.owner = None
            yield
        finally:
            guard.owner = owner
            with self._changed:
                self._pauses -= 1
                self._changed.notify_all()

    @property
    def is_selecting(self) -> bool:
        return self._selection is not None and not self._pauses

    def draw(self, count: int, choose: Choose | None) -> list[Task]:
        """Admits what the lag allows, and returns the next `count` tasks whose groups are rewarded."""
        selection = self._selection
        assert selection is not None
        self._refuse_changed_weights()
        jobs: list[Job] = []
        while len(jobs) < count:
            self._admit(count, count - len(jobs), choose)
            for job in self._take(count - len(jobs)):
                if self._is_stale(job):
                    self._account_for(job)
                    self._state.metrics.count("groups/stale", len(job.groups or ()))
                    self._state.returned.append(job.task)
                else:
                    jobs.append(job)
                    selection.count += 1
        selection.drawn += jobs
        return [job.task for job in jobs]

    def rollout(self, tasks: Sequence[Task], sample_now: Callable[[Sequence[Task]], list[Group]]) -> list[Group]:
        """The groups of drawn tasks. Any others go to `sample_now`."""
        selection = self._selection
        assert selection is not None
        self._refuse_changed_weights()
        jobs = [selection.claim(task) for task in tasks]
        others = [task for task, job in zip(tasks, jobs, strict=True) if job is None]
        sampled: list[list[Group]] = []
        if others:
            self._warn_of_selector("rolls out tasks that it has not just drawn, and the trainer waits for those")
            sampled = deal(sample_now(others), others)
        groups: list[Group] = []
        for job in jobs:
            if job is None:
                groups += sampled.pop(0)
            else:
                self._account_for(job)
                groups += job.groups or ()
        return groups

    def close(self) -> None:
        self._state.ended.set()
        self._state.pipeline = None  # A cycle of references would keep the run's weights in memory.
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_working, SECONDS_TO_UNWIND)

    # The trainer's thread.

    def _start(self) -> None:
        """Takes up the jobs of a checkpoint, and starts the worker."""
        self._has_started = True
        self._state.pipeline = self
        self._state.guard.owner = threading.current_thread()
        saved = self._state.in_flight
        if saved:
            self._admitted = saved["admitted"]
            self._demands.extend(saved["demands"])
            self._batch_size = self._trainer.prompts_per_step
            for job in restored_jobs(saved["jobs"], self._runtime.tasks):
                if job.is_rewarded:
                    self._ready.append(job)
                else:
                    self._enqueue(job)
        self._in_thread(self._work)

    def _versions(self) -> dict[str, int]:
        return {name: policy.version for name, policy in self._state.policies.items()}

    def _count_updates(self) -> None:
        """A component may change the weights too, which leaves less of the lag for sampling ahead."""
        versions = self._versions()
        changes = [versions[name] - earlier for name, earlier in self._last_versions.items()]
        self._updates_a_step = max([self._trainer.updates_per_step, *changes])
        self._last_versions = versions

    def _publish(self) -> None:
        """Gives the sampler new weights. At the start of a step, since the last can then be saved if that fails."""
        versions = self._versions()
        if versions == self._published:
            return
        sampler = self._runtime.config.sampler
        with self.paused() if self._in_lockstep else nullcontext():
            with blame(sampler), self._state.metrics.timer("refresh"):
                sampler.refresh(self._runtime)
            self._published = versions

    def _refuse_changed_weights(self) -> None:
        if self._versions() != self._published:
            raise RlplugError(
                f"The {title(self._runtime.config.selector)} changes the weights before a rollout, but the completions "
                f"were sampled earlier. Set {self._trainer.synchronous_setting}."
            )

    def _warn_of_selector(self, fact: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            selector = title(self._runtime.config.selector)
            logger.warning("The %s %s. To sample ahead, it must roll out what runtime.draw gives it.", selector, fact)

    @property
    def _steps_ahead(self) -> int:
        """How many steps may lie between a job's admission and its training, counting to that step's last update."""
        if self._in_lockstep:
            return 1
        return max((self._trainer.max_lag + 1) // self._updates_a_step - 1, 0)

    def _admit(self, count: int, missing: int, choose: Choose | None) -> None:
        """Fills the pipeline for the `missing` tasks of a draw of `count`, and for the steps after this one."""
        state, trainer, selection = self._state, self._trainer, self._selection
        assert selection is not None
        demand = min(self._demands, default=selection.count + missing)
        # With all the steps of the lag admitted, each job would have to train in its turn. One is kept for overtaking.
        spare_steps = int(self._by_task and self._steps_ahead > 1)
        later_steps = min(self._steps_ahead - spare_steps, trainer.steps - state.step)
        is_checkpoint_step = trainer.checkpoint_every > 0 and state.step % trainer.checkpoint_every == 0
        if self._in_lockstep and is_checkpoint_step:  # So that a run which ends here and is extended goes the same way.
            later_steps = 0
        for_this_step = max(missing, demand - selection.count)

        with self._changed:
            in_flight = len(self._unbatched) + len(self._batch) + len(self._ready)
        places = range(in_flight, for_this_step + later_steps * demand)
        tasks: list[Task] = []
        while len(tasks) < len(places):
            tasks += self._runtime.next_tasks(min(count, len(places) - len(tasks)), choose)
        with self._changed:
            self._batch_size = count
            for place, task in zip(places, tasks, strict=True):
                steps_later = 0 if place < for_this_step else 1 + (place - for_this_step) // demand
                batch = self._admitted - (place - in_flight) % count
                due = self._admitted + spare_steps * demand
                self._enqueue(Job(task, self._admitted, state.step + steps_later, batch, due, self._published))
                self._admitted += 1

    def _enqueue(self, job: Job) -> None:
        with self._changed:
            self._unbatched.append(job)
            self._changed.notify_all()
        if self._by_task and job.groups is None:
            self._in_thread(lambda: self._generate([job]))

    def _take(self, count: int) -> list[Job]:
        """Waits for so many ready jobs. An error in another thread is raised once they cannot come."""
        with self._changed:
            self._wait_until(lambda: len(self._ready) >= count or self._error is not None)
            if self._error is not None and len(self._ready) < count:
                raise self._error
            return [self._ready.popleft() for _ in range(count)]

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if self._batch_awaits_trainer:
                self._reward_here()
                continue
            cause = self._cause_of_waiting()
            start = time.perf_counter()
            self._changed.wait(0.1)
            self.balance.trainer_waited(cause, time.perf_counter() - start)
            poll()

    def _reward_here(self) -> None:
        """Does the worker's part for rewards that need the main thread."""
        self._batch_awaits_trainer = False
        start = time.perf_counter()
        try:
            self._reward(self._batch)
        except BaseException as error:
            self._error = self._error or error  # The draw that needs these groups raises it.
            if not isinstance(error, Exception):
                raise
        self.balance.trainer_waited(Cause.REWARDS, time.perf_counter() - start)

    def _cause_of_waiting(self) -> Cause:
        if self._is_rewarding:
            return Cause.REWARDS
        if not self._by_task:
            return Cause.WHOLE_ROLLOUTS
        finished = sum(job.groups is not None for job in self._unbatched)
        return Cause.LONG_COMPLETIONS if finished >= self._batch_size else Cause.SAMPLER

    def _is_stale(self, job: Job) -> bool:
        """Whether a token that the job sampled would be too old at this step's last update."""
        limit = self._trainer.max_lag or 2 * self._updates_a_step - 1
        for turn in turns_of(job.groups or ()):
            if turn.sampled and turn.version is not None and turn.policy in job.versions:
                # What is older than the job, the generator has chosen to reuse. Sampling again would not change that.
                oldest = max(turn.version, job.versions[turn.policy])
                if self._published[turn.policy] - oldest + self._trainer.updates_per_step - 1 > limit:
                    return True
        return False

    def _account_for(self, job: Job) -> None:
        """A job's tokens and metrics count in the step that takes it."""
        self._state.tokens += job.tokens
        self._state.stopped = self._state.stopped or job.stops
        self._state.metrics.add(job.metrics)

    # The other threads.

    def _in_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                with self._changed:
                    self._error = self._error or error
                    self._changed.notify_all()

        in_background(run)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._state.ended.is_set() or self._next_batch())
                if self._state.ended.is_set():
                    return
                batch = self._batch = self._next_batch()
                self._unbatched = [job for job in self._unbatched if job not in batch]
                self._is_working = True
            try:
                if not self._by_task:
                    self._generate(batch)
                if self._trainer_rewards:
                    self._batch_awaits_trainer = True
                else:
                    self._reward(batch)
            finally:
                with self._changed:
                    self._is_working = False
                    self._changed.notify_all()

    def _next_batch(self) -> list[Job]:
        """The jobs that the worker can take now, oldest first. Empty while it must wait."""
        if self._pauses or self._batch or self._error is not None:
            return []
        if not self._by_task:
            return [job for job in self._unbatched if job.batch == self._unbatched[0].batch]
        size = min(self._batch_size, len(self._unbatched))
        batched_after = self._admitted - len(self._unbatched) + size
        if any(job.groups is None and job.due < batched_after for job in self._unbatched):
            return []
        finished = [job for job in self._unbatched if job.groups is not None]
        return finished[:size] if len(finished) >= size else []

    def _generate(self, jobs: list[Job]) -> None:
        tasks = [job.task for job in jobs]
        runtime, state = self._runtime_for(jobs[0])
        with self.balance.sampling():
            groups = runtime.generate_for_training(tasks)
        jobs[0].add_costs(state)
        if self._by_task:
            jobs[0].metrics.discard("time/sample")  # The jobs sample at the same time, so their sum means nothing.
        with self._changed:
            for job, own in zip(jobs, deal(groups, tasks), strict=True):
                job.groups = own
                if self._by_task:  # Otherwise a generator may have left something for the rewards, outside its groups.
                    job.save()
            self._changed.notify_all()

    def _reward(self, jobs: list[Job]) -> None:
        runtime, state = self._runtime_for(jobs[0])
        self._is_rewarding = True
        runtime.reward_for_training([group for job in jobs for group in job.groups or ()])
        self._is_rewarding = False
        jobs[0].add_costs(state)
        with self._changed:
            for job in jobs:
                job.is_rewarded = True
                job.save()
            self._ready += jobs
            self._batch = []
            self._changed.notify_all()

    def _runtime_for(self, job: Job) -> tuple[LiveRuntime, RunState]:
        """A runtime with counters of its own, at the job's step, whose policies keep the sampler's present versions."""
        policies = {}
        for name, policy in self._state.policies.items():
            policies[name] = copy.copy(policy)
            policies[name].version = self._published[name]
        preview = self._state.preview if job.number == 0 else None
        state = replace(self._state, step=job.step, job=job.number, policies=policies, preview=preview, pipeline=None)
        state.tokens = 0
        state.stopped = False
        state.metrics = Metrics()
        state.begin()
        return replace(self._runtime, _state=state), state


class _Selection:
    """What the selector has taken in this step."""

    def __init__(self) -> None:
        self.drawn: list[Job] = []
        """The jobs that it has drawn, and not yet rolled out."""
        self.count = 0
        self.used = 0

    def claim(self, task: Task) -> Job | None:
        for job in self.drawn:
            if job.task is task:
                self.drawn.remove(job)
                self.used += 1
                return job
        return None


def _is_stateful(part: Component) -> bool:
    """Whether the trainer's thread touches this generator or reward between steps: for its state, or in a hook."""
    if part.kind not in ("generator", "reward"):
        return False
    has_hooks = any(name.startswith("rlplug_") for name in dir(type(part)))
    return has_hooks or type(part).state_dict is not Component.state_dict
