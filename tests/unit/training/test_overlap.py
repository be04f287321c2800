"""Sampling the next step during an update."""

import threading
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import Echo, assert_close, final_weights, rollouts, timeless

import rlplug
from rlplug import RlplugError

OVERLAP = "trainer.overlap=true", "loss.mismatch.mode=token_truncate", "trainer.lr=0.01"


@dataclass
class Copied(rlplug.Sampler):
    """Samples from a copy of the weights, as a server does."""

    logprobs_mode = "processed"
    own_weights = True

    def refresh(self, runtime):
        self.network = runtime.policy("default").network.twin()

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
    options = *OVERLAP, "trainer.checkpoint_every=2", "trainer.eval_every=1", "selector=recent"
    whole, first = (train(*options, f"trainer.steps={steps}", sampler=Copied()) for steps in (4, 2))
    resumed = train(*options, "trainer.steps=4", "resume=true", sampler=Copied(), run_dir=first.run_dir)
    assert timeless(resumed.metrics) == timeless(whole.metrics) and rollouts(resumed) == rollouts(whole)


def test_errors_reach_the_run(train):
    class Scoring(Echo):
        def score_batch(self, turns, runtime):
            return [row.sum() for row in runtime.score(turns)["logprobs"].values()]

    with pytest.raises(RlplugError, match=r"Set trainer.overlap=false"):
        train(*OVERLAP, sampler=Copied(), reward=Scoring())
    with pytest.raises(RlplugError, match="weights of its own"):
        train(*OVERLAP)
    with pytest.raises(RlplugError, match=r"Set loss.mismatch.mode"):
        train("trainer.overlap=true", sampler=Copied())
