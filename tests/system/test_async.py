"""Asynchronous training: `trainer.overlap`, and then `trainer.max_lag`."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
import pytest
from helpers import Echo, assert_close, final_weights, rollouts, timeless

import rlplug
from rlplug import RlplugError
from rlplug.builtin.generators.sample import Sample
from rlplug.builtin.samplers import Local
from rlplug.runs.component_state import read_state
from rlplug.training.balance import Cause, advice
from rlplug.training.checkpoints import checkpoints

OVERLAP = "trainer.overlap=true", "loss.mismatch.mode=token_truncate", "trainer.lr=0.01"


@dataclass
class Copied(rlplug.Sampler):
    """Samples from a copy of the weights, as a server does."""

    logprobs_mode = "processed"
    own_weights = True

    def refresh(self, runtime):
        self.network = runtime.policy("default").network.clone()

    def sample(self, requests, runtime):
        return self.network.sample(requests)


def test_the_lag_is_one_step_is_recorded_and_ends_at_a_checkpoint(train):
    result = train(*OVERLAP, "trainer.steps=5", "trainer.minibatches=2", "trainer.checkpoint_every=3", sampler=Copied())
    found = [{(turn["version"], turn["lag"]) for turn in rollouts(result, step)} for step in range(1, 6)]
    assert found == [{(0, 0)}, {(0, 2)}, {(2, 2)}, {(6, 0)}, {(6, 2)}]
    assert result.series("policy_lag") == [0, 2, 2, 0, 2]
    assert [gap > 1e-2 for gap in result.series("logprob_gap")] == [False, True, True, False, True]
    assert list(np.cumsum(result.series("tokens/generated"))) == result.series("tokens/total")
    plain = train("trainer.steps=5")
    assert [turn["task"] for turn in rollouts(result)] == [turn["task"] for turn in rollouts(plain)]


def test_sampling_and_the_update_run_at_the_same_time(train):
    both = threading.Barrier(2, timeout=30)

    @dataclass
    class Meets(Copied):
        def sample(self, requests, runtime):
            if runtime.step == 2:
                both.wait()
            return super().sample(requests, runtime)

    loss = rlplug.component("loss", "clipped")
    loss.mismatch.mode, met = "token_truncate", []
    loss.after_update = lambda _: met or met.append(both.wait())
    train("trainer.overlap=true", sampler=Meets(), loss=loss)
    assert met


def test_a_loss_without_a_ratio_is_corrected_for_the_lag(train):
    """Weighted by p / sampler's p, REINFORCE has the gradient of the ratio to the sampler's log-probs."""
    options = "trainer.eps=1e-3", "loss.aggregation=token_mean", "trainer.lr=0.01"
    lagged = train(*OVERLAP, *options, "loss=reinforce", "loss.mismatch.max=1e9", sampler=Copied())
    replay = "generator=replay", f"generator.path={lagged.run_dir}", "loss.clip_low=1", "loss.clip_high=1e9"
    assert_close(final_weights(lagged), final_weights(train(*options, *replay)), 1e-5)
    assert lagged.series("grad_norm")[1] != pytest.approx(
        train(*options, *replay[:2], "loss=reinforce").series("grad_norm")[1], rel=1e-2
    )


def test_it_resumes_exactly(train):
    options = *OVERLAP, "trainer.checkpoint_every=2", "trainer.eval_every=1", "eval.limit=1", "selector=recent"
    whole, first = (train(*options, f"trainer.steps={steps}", sampler=Copied()) for steps in (4, 2))
    resumed = train(*options, "trainer.steps=4", "resume=true", sampler=Copied(), run_dir=first.run_dir)
    assert timeless(resumed.metrics) == timeless(whole.metrics) and rollouts(resumed) == rollouts(whole)


def test_a_resumed_run_may_not_move_its_checkpoints(train):
    """The step after a checkpoint has no lag, so their places are part of the algorithm."""
    first = train(*OVERLAP, "trainer.steps=1", sampler=Copied())
    again = *OVERLAP, "resume=true", "trainer.checkpoint_every=3"
    with pytest.raises(RlplugError, match=r"trainer\.checkpoint_every: 10 -> 3"):
        train(*again, sampler=Copied(), run_dir=first.run_dir)
    assert "trainer.checkpoint_every" in rlplug.configure().may_change()


@pytest.mark.parametrize("failing_step", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_an_error_while_sampling_ahead_saves_the_step_under_way(train, tmp_path, failing_step):
    """The resumed run samples the failed step again, like one with a checkpoint before it."""
    failing = {failing_step}

    class Flaky(Echo):
        def score_batch(self, turns, runtime):
            if runtime.step in failing and not runtime.evaluating:
                raise ConnectionError(failing.pop())
            return super().score_batch(turns, runtime)

    options = *OVERLAP, "selector=recent", "loss.kl.coef=0.1", "loss.kl.target=0.001", "trainer.eval_every=1"
    options += "eval.limit=1", "trainer.prompts_per_step=2", f"trainer.steps={failing_step}"
    with pytest.raises(ConnectionError):
        train(*options, sampler=Copied(), reward=Flaky(noise=0.1), run_dir=tmp_path / "run")
    assert list(checkpoints(tmp_path / "run")) == [failing_step - 1]
    resumed = train(*options, "resume=true", sampler=Copied(), reward=Flaky(noise=0.1), run_dir=tmp_path / "run")
    whole = train(*options, f"trainer.checkpoint_every={failing_step - 1}", sampler=Copied(), reward=Flaky(noise=0.1))
    assert timeless(resumed.metrics) == timeless(whole.metrics) and rollouts(resumed) == rollouts(whole)


USES = {
    "a critic's values": lambda part, turns: part.critic.predict(turns),
    "a critic's update": lambda part, turns: part.critic.fit(turns, lambda values, *_: values**2),
    "a policy's outputs": lambda part, turns: part.policy.outputs(part.policy.network, turns),
    "a policy's update": lambda part, turns: part.policy.with_optimizer(rlplug.AdamW()).update(
        turns, lambda _: lambda outputs: {"loss": outputs["logprobs"].sum()}, "selector"
    ),
    "the runtime that setup gave": lambda part, turns: part.runtime.score(turns),
    "that runtime's sampler": lambda part, turns: part.runtime.sample(turns),
    "that runtime's draw": lambda part, turns: part.runtime.draw(),
}


@pytest.mark.parametrize("use", USES)
def test_no_weights_are_used_while_an_update_may_change_them(train, use):
    class Using(rlplug.Reward):
        def setup(self, runtime):
            self.runtime, self.policy = runtime, runtime.policy("default")
            self.critic = runtime.critic("own", rlplug.AdamW())

        def score_batch(self, turns, runtime):
            USES[use](self, turns)

    with pytest.raises(RlplugError, match=r"trainer.overlap=false"):
        train(*OVERLAP, sampler=Copied(), reward=Using())


def test_an_update_leaves_the_cache_of_a_network_that_is_sampling(start, backend, monkeypatch):
    runtime = start(backend, "backend.sync_every=1")
    requests = [rlplug.Request(task, runtime.encode(task.prompt), rlplug.Sampling(6)) for task in runtime.tasks[:3]]
    network = runtime.policy("default").network
    expected = [turn.ids for turn in network.sample(requests)]
    add = rlplug.toolkit.Completions.add

    def add_and_free(*arguments):
        runtime.config.backend.drop_kv_caches()  # As the update's thread may at any time.
        return add(*arguments)

    monkeypatch.setattr(rlplug.toolkit.Completions, "add", add_and_free)
    assert [turn.ids for turn in network.sample(requests)] == expected


LAGGED = "trainer.max_lag=4", "trainer.lr=0.01"


def trained_tasks(result, step=None):
    """One entry for each group."""
    return [turn["task"]["id"] for turn in rollouts(result, step) if turn["turn"] == 0]


@pytest.fixture
def release(monkeypatch):
    """The rollout of a run's first task does not end before this event is set."""
    event = threading.Event()
    generate = Sample.generate

    def generate_slowly(self, tasks, runtime):
        groups = generate(self, tasks, runtime)
        if runtime._state.job == 0:
            groups[0].turns[0].info["held"] = True
            assert event.wait(60)
        return groups

    monkeypatch.setattr(Sample, "generate", generate_slowly)
    yield event
    event.set()


def wait_for(runtime, condition):
    pipeline = runtime._state.pipeline
    with pipeline._changed:
        assert pipeline._changed.wait_for(lambda: condition(pipeline), 60)


def step_of_held(result):
    return [turn["step"] for turn in rollouts(result) if turn["info"].get("held")]


def test_a_long_group_is_overtaken_once_and_then_waited_for(train, release):
    class Releasing(rlplug.Selector):
        def select(self, runtime):
            if runtime.step == 2:  # Far more than a step's groups finish meanwhile, and could train in its place.
                threading.Timer(0.5, release.set).start()
            return super().select(runtime)

    result = train(*LAGGED, "trainer.steps=7", selector=Releasing())
    assert step_of_held(result) == [2]
    assert result.series("groups/selected") == [4] * 7 and not result.series("groups/stale")
    assert Counter(trained_tasks(result)) == Counter(trained_tasks(train("trainer.steps=7", "trainer.lr=0")))
    assert 0 < max(turn["lag"] for turn in rollouts(result)) <= 4
    assert list(np.cumsum(result.series("tokens/generated"))) == result.series("tokens/total")
    assert result.series("time/trainer_idle_share")[0] > 0 and result.series("mismatch_weight")


@pytest.mark.parametrize("sync_every", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_each_token_has_the_log_prob_of_its_own_version(start, backend, sync_every, monkeypatch):
    """The weights change after every few tokens, while more requests keep coming."""
    runtime = start(backend, *LAGGED, f"backend.sync_every={sync_every}", "sampler.batch_size=4")
    policy, sampler = runtime.policy("default"), runtime.config.sampler
    monkeypatch.setattr(runtime.tokenizer, "end_ids", frozenset())
    sampling = rlplug.Sampling(12, temperature=0.8, top_logprobs=2)
    requests = [rlplug.Request(runtime.tasks[0], [5, 6, 7 + seed % 2], sampling, seed=seed) for seed in range(6)]
    has_decoded = threading.Semaphore(0)
    add = rlplug.toolkit.Completions.add

    def add_and_wait(*arguments):
        add(*arguments)
        has_decoded.release()
        time.sleep(0.005)

    monkeypatch.setattr(rlplug.toolkit.Completions, "add", add_and_wait)
    networks = {0: policy.network.clone()}
    sampler.refresh(runtime)
    with ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(sampler.sample, requests[first : first + 2], runtime) for first in (0, 2, 4)]
        while not all(call.done() for call in calls):
            if policy.version < 3 and has_decoded.acquire(timeout=0.05):
                with sampler._background.changing_weights({"default": policy.version}):  # It must not finish meanwhile.
                    policy.map_weights(lambda name, weight, xp: weight * 1.1)
                    networks[policy.version] = policy.network.clone()
                    while has_decoded.acquire(blocking=False):
                        pass
                sampler.refresh(runtime)
            time.sleep(0.001)
    turns = [turn for call in calls for turn in call.result()]
    assert any(len(set(turn.versions)) > 1 for turn in turns)
    scores = {version: policy.outputs(network, turns)["logprobs"] for version, network in networks.items()}
    for turn in turns:
        expected = [scores[version][turn][place] for place, version in enumerate(turn.versions)]
        np.testing.assert_allclose(turn.sampler_logprobs, expected, atol=1e-4)
        assert turn.sampler_top_ids.shape == (12, 2)
    assert np.abs(scores[0][turns[0]] - scores[1][turns[0]]).max() > 1e-2


@pytest.mark.slow
def test_a_pause_changes_no_sample(start, backend):
    runtime = start(backend)
    network = runtime.policy("default").network
    requests = [rlplug.Request(runtime.tasks[0], [5, 6], rlplug.Sampling(6), seed=seed) for seed in range(3)]
    completions = rlplug.toolkit.Completions(requests, runtime.tokenizer)
    network.decode_until(completions, 8, should_pause=lambda: True)
    index = completions.alive[-1]
    later = rlplug.toolkit.Completions([requests[index]], runtime.tokenizer)
    later.take_over(0, completions, index)
    assert len(later.ids(0)) == 1
    network.decode_until(later, 8, should_pause=lambda: False)
    assert later.turn(0).ids == network.sample(requests)[index].ids


def test_the_lag_counts_to_the_last_update_of_a_step(train):
    result = train("trainer.max_lag=6", "trainer.minibatches=2", "trainer.steps=6", "advantage=remax")
    assert max(turn["lag"] for turn in rollouts(result)) + 1 <= 6
    assert not result.series("groups/stale")


def test_what_has_grown_too_old_is_counted_and_its_task_sampled_again(train):
    class Editing(rlplug.Selector):
        def select(self, runtime):
            groups = super().select(runtime)
            if runtime.step == 1:
                wait_for(runtime, lambda pipeline: len(pipeline._ready) == 8)
            return groups

        def weigh(self, groups, runtime):
            for _ in range(5 if runtime.step == 1 else 0):
                runtime.policy("default").map_weights(lambda name, weight, xp: weight)
            return {}

    result = train(*LAGGED, "trainer.steps=3", selector=Editing())
    assert sum(result.series("groups/stale")) == 8
    assert max(turn["lag"] for turn in rollouts(result)) <= 4
    assert Counter(trained_tasks(result)) == Counter(trained_tasks(train("trainer.steps=3")))


@dataclass
class Failing(rlplug.Selector):
    """Fails at a step, once."""

    step: int = 0
    failures: ClassVar[list] = []

    def select(self, runtime):
        if runtime.step == self.step and self.failures:
            raise self.failures.pop()
        groups = super().select(runtime)
        if self.failures:
            wait_for(runtime, lambda pipeline: any(job.groups for job in pipeline._unbatched))
        return groups


def test_a_checkpoint_holds_what_was_in_flight(train, tmp_path, release):
    """Finished groups train as they are, and unfinished ones are sampled again."""
    Failing.failures.append(ConnectionError())
    options = *LAGGED, "trainer.steps=6", "trainer.checkpoint_every=0", "resume=true"
    with pytest.raises(ConnectionError):
        train(*options, selector=Failing(step=2), run_dir=tmp_path / "run")
    release.set()
    jobs = read_state(checkpoints(tmp_path / "run")[1])["in_flight"]["jobs"]
    finished = [turn.ids for job in jobs for group in job.get("groups", ()) for turn in group.turns]
    assert len(jobs) == 12 and 0 < len(finished) < 48

    resumed = train(*options, selector=Failing(step=2), run_dir=tmp_path / "run")
    trained = [turn["ids"] for turn in rollouts(resumed)]
    assert all(ids in trained for ids in finished)
    expected = Counter(trained_tasks(train("trainer.steps=6", "trainer.lr=0")))
    assert Counter(trained_tasks(resumed)) == expected
    assert resumed.series("tokens/total")[-1] == sum(map(len, trained))


def test_a_sampler_that_cannot_take_new_weights_loses_no_step(train, tmp_path):
    class Lost(Local):
        def refresh(self, runtime):
            if runtime.policy("default").version == 2:
                raise ConnectionError
            super().refresh(runtime)

    with pytest.raises(ConnectionError):
        train(*LAGGED, "trainer.steps=4", sampler=Lost(), run_dir=tmp_path / "run")
    assert list(checkpoints(tmp_path / "run")) == [2]


def test_after_another_threads_error_a_pause_still_waits_for_the_reward(train):
    is_rewarding, may_finish = threading.Event(), threading.Event()
    batches = []

    class Held(Echo):
        def score_batch(self, turns, runtime):
            batches.append(turns)
            if len(batches) == 2:
                is_rewarding.set()
                assert may_finish.wait(60)
            return super().score_batch(turns, runtime)

    class Pausing(rlplug.Selector):
        def weigh(self, groups, runtime):
            assert is_rewarding.wait(60)
            runtime._state.pipeline._in_thread(lambda: 1 / 0)
            threading.Timer(0.2, may_finish.set).start()
            with runtime._state.pipeline.paused():  # As before an evaluation.
                assert may_finish.is_set()
            return {}

    with pytest.raises(ZeroDivisionError):
        train(*LAGGED, "trainer.steps=4", selector=Pausing(), reward=Held())


def test_the_calls_of_a_concurrent_generator_have_random_numbers_of_their_own(train, monkeypatch):
    numbers = []
    generate = Sample.generate

    def draw_and_generate(self, tasks, runtime):
        numbers.append(runtime.rng("hint").random())
        return generate(self, tasks, runtime)

    monkeypatch.setattr(Sample, "generate", draw_and_generate)
    train(*LAGGED, "trainer.steps=1")
    assert len(set(numbers)) == 4


def test_a_fork_draws_the_tasks_in_flight_again(train):
    options = "trainer.steps=4", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=4"
    parent = train(*LAGGED, *options)
    fork = train(*options, "trainer.max_lag=0", f"fork={checkpoints(parent.run_dir)[1]}")
    later = [task for step in (2, 3, 4) for task in trained_tasks(fork, step)]
    assert Counter(trained_tasks(parent, 1) + later) == Counter(trained_tasks(parent))
    assert {turn["version"] for turn in rollouts(fork, 2)} == {1}


@dataclass
class Counting(Sample):
    """Keeps state, and is not written for threads."""

    calls: int = field(default=0, init=False)
    busy: ClassVar[threading.Lock] = threading.Lock()

    def generate(self, tasks, runtime):
        assert self.busy.acquire(blocking=False) and len(tasks) > 1
        groups = super().generate(tasks, runtime)
        self.calls += not runtime.evaluating
        self.busy.release()
        return groups

    def state_dict(self):
        assert not self.busy.locked()
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_other_generators_and_all_rewards_get_whole_batches_one_at_a_time(train):
    sizes = []

    class Watched(Echo):
        def score_batch(self, turns, runtime):
            assert not Counting.busy.locked()
            if runtime.evaluating:
                assert {turn.version for turn in turns} == {runtime.policy("default").version}
                assert all(turn.versions is None for turn in turns)
            else:
                sizes.append(len(turns))
            return super().score_batch(turns, runtime)

    options = "trainer.steps=4", "trainer.eval_every=2", "eval.limit=2", "trainer.checkpoint_every=1"
    options += "trainer.keep_checkpoints=4", f"generator={__name__}:Counting"
    result = train(*LAGGED, *options, reward=Watched(noise=0.1))
    assert sizes == [16] * 4
    for step, checkpoint in checkpoints(result.run_dir).items():
        saved = read_state(checkpoint)
        finished = sum("groups" in job for job in saved["in_flight"]["jobs"]) // 4
        assert saved["components"]["generator"]["calls"] == step + finished


@pytest.mark.parametrize(
    "options",
    [
        "selector=informative selector.source=curriculum selector.mean_above=0.05",
        pytest.param("selector=recent trainer.token_budget=300", marks=pytest.mark.slow),
        pytest.param("algorithm=ppo trainer.max_lag=40", marks=pytest.mark.slow),
        pytest.param("backend=mlx model.lora.rank=2 loss.kl.coef=0.1", marks=pytest.mark.slow),
        pytest.param("backend.precision=bf16 generator=branching", marks=pytest.mark.slow),
        pytest.param("backend=mlx backend.precision=bf16", marks=pytest.mark.slow),
        pytest.param("backend.fast=false", marks=pytest.mark.slow),
    ],
)
def test_components_work_unchanged(train, options, caplog):
    result = train(*LAGGED, "trainer.steps=5", *options.split())
    assert len(result.series("grad_norm")) > 2 and "To sample ahead" not in caplog.text


def test_a_selector_that_picks_its_own_tasks_gets_fresh_groups(train, caplog):
    class Own(rlplug.Selector):
        def select(self, runtime):
            drawn, _ = runtime.draw(2)
            tasks = [replace(drawn, id="own"), drawn]
            groups = runtime.rollout(tasks)
            assert [group.task for group in groups] == tasks
            assert groups[0].turns[0].version == runtime.policy("default").version
            return groups

    result = train(*LAGGED, selector=Own())
    assert result.series("groups/unused") == [1, 1] and caplog.text.count("To sample ahead") == 1


def test_a_selector_that_samples_from_weights_of_its_own_is_refused(train):
    class Perturbing(rlplug.Selector):
        def select(self, runtime):
            tasks = runtime.draw()
            runtime.policy("default").map_weights(lambda name, weight, xp: weight * 2)
            return runtime.rollout(tasks)

    with pytest.raises(RlplugError, match=r"changes the weights before a rollout.*trainer.max_lag=0"):
        train(*LAGGED, selector=Perturbing())


@pytest.mark.parametrize("mode", ["trainer.max_lag=4", "trainer.overlap=true"])
def test_a_reward_function_in_this_process_can_use_signals(train, mode):
    def on_main_thread(completions):
        return [float(threading.current_thread() is threading.main_thread())] * len(completions)

    assert train(mode, "trainer.steps=3", reward=on_main_thread).series("reward/mean") == [1, 1, 1]


class Wrapped(Local):
    def sample(self, requests, runtime):
        return super().sample(requests, runtime)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ("trainer.max_lag=4", {"sampler": Copied()}, "takes new weights while it samples"),
        ("trainer.max_lag=4", {"sampler": Wrapped()}, "takes new weights while it samples"),
        ("trainer.overlap=true sampler=coarse", {}, "weights of its own"),
        ("trainer.max_lag=4 loss.mismatch.mode=none", {}, "Set loss.mismatch.mode"),
        ("trainer.max_lag=4 trainer.minibatches=2 trainer.epochs=2", {}, "Raise trainer.max_lag to 7"),
        ("trainer.max_lag=4 backend.compile=true", {}, "Set backend.compile=false"),
        ("trainer.max_lag=4 model.router_replay=true", {}, "in a synchronous run"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_loads(toy, options, settings, message):
    with pytest.raises(RlplugError, match=message):
        rlplug.configure(*toy, *options.split(), **settings)


@pytest.mark.parametrize(
    ("trainer", "sampler", "said"),
    [
        (
            {Cause.SAMPLER: 0.3, Cause.REWARDS: 0.1},
            0.0,
            "waited 40% of the time, and the sampler 0%. The sampler needs",
        ),
        ({Cause.LONG_COMPLETIONS: 0.3}, 0.2, "outlast the lag"),
        ({Cause.SAMPLER: 0.01}, 0.5, "The trainer needs more devices"),
    ],
)
def test_the_advice_names_the_slower_side(trainer, sampler, said):
    assert said in advice(trainer, sampler)
