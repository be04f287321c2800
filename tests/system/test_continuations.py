"""`Turn.continuation` and `Turn.arrays`."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from helpers import TASK, flat_scores, make_turn, quick_if

import rlplug
from rlplug import Group, Request, RlplugError, Sampling, Stop
from rlplug.runs.component_state import read_state, snapshot, write_state
from rlplug.runs.records import rollout_lines
from rlplug.runs.task_file import TaskFile
from rlplug.training.loop import score


def sampled(runtime, count=1, **sampling):
    task = runtime.tasks[0]
    return runtime.sample([Request(task, runtime.encode(task.prompt, task), Sampling(**sampling))] * count)


def full_length(runtime, tokens, **sampling):
    return next(turn for turn in sampled(runtime, 16, max_new_tokens=tokens, **sampling) if turn.truncated)


@dataclass
class IgnoresStems(rlplug.Sampler):
    """Samples `max_new_tokens` after any prompt."""

    logprobs_mode = "processed"

    def sample(self, requests, runtime):
        return runtime.policy("default").network.sample([replace(request, stem_length=0) for request in requests])


@pytest.mark.parametrize(
    "options",
    [
        quick_if(True, ["backend.sync_every=4"]),
        quick_if(True, ["backend=mlx"]),
        quick_if(False, ["backend.fast=false"]),
        quick_if(False, ["backend=mlx", "backend.fast=false"]),
    ],
)
def test_stems_of_all_lengths_share_a_batch_and_give_whole_completions(start, options):
    runtime = start(*options)
    source = full_length(runtime, 9, temperature=0.7)
    before = runtime._state.tokens
    batches = []
    sample = runtime.config.sampler.sample
    runtime.config.sampler.sample = lambda requests, runtime: batches.append(requests) or sample(requests, runtime)
    turns = runtime.sample([source.continuation(keep) for keep in range(9)])

    assert len(batches) == 1
    assert runtime._state.tokens - before == sum(len(turn.ids) - keep for keep, turn in enumerate(turns))
    for keep, turn in enumerate(turns):
        assert (turn.prompt_ids, turn.ids[:keep], turn.stem_length) == (source.prompt_ids, source.ids[:keep], keep)
        assert turn.parent is None and turn.sampling == source.sampling and turn.text == runtime.decode(turn.ids)
        assert len(turn.ids) == 9 if turn.truncated else turn.ids[-1] in runtime.tokenizer.end_ids
    assert len({tuple(turn.ids) for turn in turns}) > 5
    reported = np.concatenate([turn.sampler_logprobs for turn in turns])
    np.testing.assert_allclose(flat_scores(runtime, turns), reported, atol=1e-4)


def test_a_continued_turn_is_sampled_again_without_its_stem(start):
    runtime = start()
    source = full_length(runtime, 6, temperature=0)
    (continued,) = runtime.sample([source.continuation(4)])
    (again,) = runtime.sample([continued])
    assert (again.ids, again.stem_length) == (source.ids, 0)


def test_a_continuation_ends_where_one_greedy_completion_does(start):
    runtime = start(sampler=IgnoresStems())
    (whole,) = sampled(runtime, max_new_tokens=8, temperature=0)
    (start_of_it,) = sampled(runtime, max_new_tokens=3, temperature=0)
    (continued,) = runtime.sample([start_of_it.continuation(max_new_tokens=8)])
    assert (continued.ids, continued.text, continued.stop) == (whole.ids, whole.text, Stop.LENGTH)

    (stopped,) = sampled(runtime, max_new_tokens=8, temperature=0, stop=(runtime.decode(whole.ids[:4]),))
    assert stopped.stop is Stop.STRING and len(stopped.ids) >= 3
    (across,) = runtime.sample([stopped.continuation(keep=len(stopped.ids) - 1)])
    assert (across.ids, across.text, across.stop) == (stopped.ids, stopped.text, Stop.STRING)


def test_a_kv_cache_that_holds_a_completion_holds_its_continuation(start):
    runtime = start()
    runtime.tokenizer.end_ids = frozenset()
    (source,) = sampled(runtime, max_new_tokens=80)
    footprint = runtime.policy("default").network.cache_footprint()
    runtime.config.backend.kv_cache_mb = footprint.pages_for(len(source.prompt_ids) + 80) * footprint.page_bytes / 2**20
    assert [len(turn.ids) for turn in runtime.sample([source.continuation(78)] * 2)] == [80, 80]


def test_a_stem_from_earlier_weights_keeps_its_samplers_logprobs_as_the_old_ones(start):
    runtime = start()
    source = full_length(runtime, 4)
    runtime.policy("default").version += 1
    stale, fresh = runtime.sample([source.continuation(2), source.continuation(0)])
    score([stale, fresh], runtime)
    assert stale.old_logprobs is stale.sampler_logprobs and fresh.old_logprobs is None

    warmer = replace(source.continuation(2), sampling=Sampling(4, temperature=2))
    with pytest.raises(RlplugError, match="must keep its turn's prompt, temperature"):
        runtime.sample([warmer])


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({}, {}, "after 0 to 2 tokens, not 3"),
        ({}, {"keep": -1}, "not -1"),
        ({"stop": Stop.LENGTH}, {"max_new_tokens": 3}, "a max_new_tokens above"),
        ({"sampled": False}, {"keep": 1}, "given completion"),
    ],
)
def test_what_cannot_be_continued_is_refused(fields, arguments, message):
    with pytest.raises(RlplugError, match=message):
        make_turn([5, 6, 7], **fields).continuation(**arguments)


class Fragments(rlplug.Generator):
    def generate(self, tasks, runtime):
        stem = full_length(runtime, 2)
        stem.graded = False
        rest = runtime.sample([Request(stem.task, stem.prompt_ids + stem.ids, self.sampling, parent=stem)] * 2)
        return [Group(stem.task, [stem, *rest])]


def test_a_completion_in_fragments_is_not_graded_on_its_last(start):
    runtime = start()
    runtime.config.generator = Fragments(max_new_tokens=2)
    with pytest.raises(RlplugError, match=r"only the last part\. Sample turn\.continuation"):
        runtime.rollout(runtime.tasks[:1])


def test_a_turns_arrays_are_checkpointed_and_not_logged(tmp_path):
    turn = make_turn(arrays={"features": np.full((2, 3), 12345, np.int32)}, stem_length=1)
    groups = [Group(TASK, [turn])]
    (line,) = rollout_lines(groups, 1, TaskFile(tmp_path))
    assert "features" not in line and "12345" not in line

    saved = snapshot(groups)
    turn.arrays["features"] += 1
    write_state(tmp_path, {"buffer": saved}, tmp_path)
    (restored,) = read_state(tmp_path)["buffer"][0].turns
    np.testing.assert_array_equal(restored.arrays["features"], np.full((2, 3), 12345, np.int32), strict=True)
    assert restored.stem_length == 1
