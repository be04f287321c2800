"""What evaluation reports."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import Echo, make_group, quick_if, timeless
from scipy.stats import sem

import rlplug
from rlplug import RlplugError
from rlplug.cli import main
from rlplug.interfaces.settings import Eval
from rlplug.toolkit import mean_with_stderr
from rlplug.training.checkpoints import checkpoints
from rlplug.training.evaluation import set_statistics

ONLY_EVALUATE = "trainer.steps=0", "trainer.eval_every=1"


@pytest.mark.parametrize(
    ("rewards", "mean"), [([1, None, None, None], 0.25), ([-2, -4, None], -10 / 3), ([1, 0], 0.5), ([None], 0)]
)
def test_an_unscored_episode_never_raises_the_mean(rewards, mean):
    groups = [make_group([reward]) for reward in rewards]
    assert set_statistics(groups, Eval(), rewards_of=lambda task: {})["reward"] == pytest.approx(mean)


def test_each_set_may_have_its_own_reward_samples_and_limit_and_is_shown(train, toy_file, capsys):
    sets = [f"eval.tasks.{name}{option}" for name in "ab" for option in ("=file", f".path={toy_file}")]
    own = "eval.sets.b.samples=4", "eval.sets.b.limit=2", "eval.sets.b.reward=length", "eval.sets.b.temperature=0"
    result = train(*ONLY_EVALUATE, *sets, *own, "eval.limit=3", "eval.sets.b.reward.length.target=1")
    (row,) = result.metrics
    turns = {x: (result.run_dir / f"eval/{x}/step-000000.jsonl").read_text().splitlines() for x in "ab"}
    found = {x: {(*t["rewards"], t["sampling"]["temperature"]) for t in map(json.loads, turns[x])} for x in "ab"}
    assert (len(turns["a"]), len(turns["b"])) == (3, 8) and found["b"] == {("length", 0)} != found["a"]
    assert "eval/b/pass@4" in row and "eval/pass@1" in row and "eval/pass@4" not in row
    shown = capsys.readouterr().err
    assert all(f"eval/{name}/reward {row[f'eval/{name}/reward']:.3f}" in shown for name in "ab")
    with pytest.raises(RlplugError, match=r"Unknown evaluation set in eval.sets: 'c'"):
        train(*sets, "eval.sets.c.samples=2")


@pytest.mark.parametrize(
    ("accuracy", "overrides", "passes"), [(0, [], 0), (1, [], 1), (0, ["eval.pass_reward=0.9"], 1)]
)
def test_form_alone_does_not_pass_beside_a_users_function(train, caplog, accuracy, overrides, passes):
    def own(completions):
        return [accuracy] * len(completions)

    rewards = {"own": own, "words": rlplug.component("reward", "words", min=0)}
    (row,) = train(*ONLY_EVALUATE, "eval.limit=2", *overrides, reward=rewards).metrics
    assert (row["eval/reward"], row["eval/pass@1"]) == (1 + accuracy, passes) and "pass@k" not in caplog.text


def test_two_functions_of_the_users_give_no_pass_at_k(train, caplog):
    caplog.set_level("INFO", "rlplug")
    rewards = {
        "accuracy": lambda completions: [0] * len(completions),
        "tags": lambda completions: [1] * len(completions),
    }
    (row,) = train(*ONLY_EVALUATE, "eval.limit=2", reward=rewards).metrics
    assert row["eval/reward"] == 1 and not any("pass@" in name for name in row)
    assert caplog.text.count("has no pass@k") == 1


@pytest.mark.parametrize(
    ("scores", "weights", "passes"),
    [
        ({"accuracy": None, "tags": 1}, {"accuracy": 1, "tags": 1}, None),
        ({"accuracy": 1, "cost": 1}, {"accuracy": 1, "cost": -0.1}, None),
        ({"an agent's accuracy": 0, "an agent's format": 1}, {}, None),
        ({"accuracy": 0.5}, {"accuracy": 2}, None),
        ({"accuracy": 1}, {"accuracy": 2}, 1),
        ({"accuracy": 0, "tags": 1}, {"accuracy": 1, "tags": 0}, 0),
    ],
)
def test_pass_at_k_is_given_only_where_one_score_settles_it(scores, weights, passes):
    group = make_group([1])
    group.turns[0].rewards = scores
    rewards = {name: rlplug.Reward(weight=weight) for name, weight in weights.items()}
    assert set_statistics([group], Eval(), rewards_of=lambda task: rewards).get("pass@1") == passes


@pytest.mark.parametrize(("threshold", "passes"), [(None, 0), (1, 1), (1.5, 0.5), (3, 0)])
def test_a_threshold_alone_decides_what_passes(threshold, passes):
    group = make_group([1, 2])
    for turn in group.turns:
        turn.correct = False
    assert set_statistics([group], Eval(pass_reward=threshold), rewards_of=lambda task: {})["pass@1"] == passes


def test_a_failure_that_is_not_the_completions_is_no_score():
    right, failed = make_group([1]), make_group([None])
    right.turns[0].correct = failed.turns[0].reward_failed = True
    statistics = set_statistics([right, failed], Eval(), rewards_of=lambda task: {})
    assert (statistics["reward"], statistics["pass@1"], statistics["reward/unscored"]) == (1, 1, 0.5)


def test_an_evaluation_in_which_the_reward_always_fails_ends_the_run(train):
    with pytest.raises(RlplugError, match="Nothing was scored in evaluation"):
        train(*ONLY_EVALUATE, "eval.limit=2", reward=lambda completions: [float("nan")] * len(completions))


def test_a_well_formed_wrong_answer_does_not_pass(train, tmp_path):
    from rlplug.testing.tiny import save_model

    class Wrong(rlplug.Sampler):
        def sample(self, requests, runtime):
            ids = [*runtime.encode(text := "<think>hm</think><answer>-7</answer>"), 0]
            return [request.reply(ids, [-1.0] * len(ids), text, rlplug.Stop.END) for request in requests]

    options = f"model.name={save_model(tmp_path / 'bytes')}", "reward=[exact,format]", "eval.limit=2"
    (row,) = train(*ONLY_EVALUATE, *options, sampler=Wrong()).metrics
    assert (row["eval/reward"], row["eval/pass@1"]) == (1, 0)


def test_a_later_evaluation_has_the_runs_own_trainer_settings(train):
    def progress(completions, trainer_state):
        return [trainer_state.global_step / trainer_state.max_steps] * len(completions)

    result = train("trainer.steps=1", "trainer.eval_every=1", "eval.limit=2", reward=progress)
    assert rlplug.evaluate(result.run_dir, reward=progress)["eval/reward"] == result.series("eval/reward")[-1] > 0


COUNTING = """
from dataclasses import dataclass
import rlplug

@dataclass
class Counting(rlplug.Reward):
    offset: int = 0
    def setup(self, runtime): self.seen, self.runtime = 0, runtime
    def state_dict(self): return {"seen": self.seen}
    def load_state_dict(self, state): self.seen = state["seen"]
    def score(self, turn):
        self.seen += not self.runtime.evaluating
        return self.offset + self.seen
"""


def test_a_checkpoint_is_evaluated_with_its_rewards_state(train, tmp_path):
    (file := tmp_path / "counting.py").write_text(COUNTING)
    result = train("trainer.eval_every=1", "trainer.steps=1", "eval.limit=2", reward={"mine": f"{file}:Counting"})
    assert rlplug.evaluate(result.run_dir)["eval/reward"] == result.series("eval/reward")[-1] > 0
    assert rlplug.evaluate(result.run_dir, "reward.mine.offset=-1")["eval/reward"] == -1


def sampling_of(result, evaluation=None):
    used = rlplug.load(result.run_dir).turns(evaluation=evaluation)["sampling"]
    return {(each["max_new_tokens"], each["top_p"], each["top_k"]) for each in used}


def named_sets(file, names):
    return [f"eval.tasks.{name}{option}" for name in names for option in ("=file", f".path={file}")]


@pytest.mark.parametrize(
    "method",
    [
        quick_if(method in ("generator=sample", "algorithm=sft"), method)
        for method in ("generator=sample", "algorithm=sft", "generator=branching", "algorithm=self_play")
    ],
)
def test_evaluation_has_its_own_length_top_p_and_top_k_for_all_sets_and_for_each(train, toy_file, method):
    own = "eval.max_new_tokens=9", "eval.top_p=0.9", "eval.sets.b.max_new_tokens=3", "eval.sets.b.top_k=0"
    options = method, "generator.top_k=5", "eval.limit=2", "eval.reward=length"
    result = train(*ONLY_EVALUATE, *options, *named_sets(toy_file, "ab"), *own)
    assert (sampling_of(result, "a"), sampling_of(result, "b")) == ({(9, 0.9, 5)}, {(3, 0.9, 0)})


def test_it_scores_as_a_generator_with_those_options_does_and_leaves_training_alone(train):
    options = "trainer.steps=1", "trainer.eval_every=1", "eval.limit=4"
    sampling = "max_new_tokens=12", "top_p=0.8", "top_k=9"
    own = train(*options, *(f"eval.{each}" for each in sampling))
    alike = train(*options, *(f"generator.{each}" for each in sampling), "trainer.steps=0")
    assert timeless(own.metrics[:1]) == timeless(alike.metrics) and sampling_of(own) == {(6, 1, 0)}


def test_a_generator_that_ignores_the_evaluations_sampling_is_refused(toy, tmp_path):
    @dataclass
    class Early(rlplug.Generator):
        def setup(self, runtime):
            self.fixed = self.sampling

        def generate(self, tasks, runtime):
            requests = [rlplug.Request(task, runtime.encode(task.prompt), self.fixed) for task in tasks]
            return [rlplug.Group(turn.task, [turn]) for turn in runtime.sample(requests)]

    usual = [each for each in toy if not each.startswith("generator.")]
    with pytest.raises(RlplugError, match=r"ignored eval\.top_k=3, and sampled with 0"):
        rlplug.train(*usual, *ONLY_EVALUATE, "eval.top_k=3", generator=Early(max_new_tokens=2), run_dir=tmp_path)


def test_an_evaluation_that_outgrows_the_context_is_refused_and_drops_no_row(train):
    with pytest.raises(RlplugError, match=r"do not fit .* Lower eval\.sets\.held_out\.max_new_tokens"):
        train("trainer.eval_every=1", "eval.max_new_tokens=9", "eval.sets.held_out.max_new_tokens=254")


def test_the_standard_error_is_over_tasks_and_not_over_episodes():
    """Tasks differ in difficulty and in their number of episodes. The error must match the mean's real spread."""
    rng = np.random.default_rng(0)

    def draw():
        tasks = zip(rng.beta(0.3, 0.3, 30), rng.integers(4, 17, 30), strict=True)
        values = [(str(task), x) for task, (p, size) in enumerate(tasks) for x in (rng.random(size) < p).tolist()]
        return list(mean_with_stderr("score", values).values())

    means, errors = np.array([draw() for _ in range(1000)]).T
    assert errors.mean() == pytest.approx(means.std(), rel=0.08)
    assert mean_with_stderr("score", [("a", 1), ("a", 0)]) == {"score": 0.5}


def test_each_score_is_logged_and_shown_with_its_standard_error(train, toy_file, capsys):
    sizes = "eval.samples=4", "eval.limit=6", "eval.sets.b.limit=9", "eval.pass_reward=0.1"
    result = train(*ONLY_EVALUATE, *named_sets(toy_file, "ab"), *sizes, reward={"echo": Echo(noise=0.11)})
    (row,), shown = result.metrics, capsys.readouterr().err
    errors = {}
    for name in "ab":
        by_task = rlplug.load(result.run_dir).turns(evaluation=name).groupby("task_id")["reward"]
        errors[name] = sem(by_task.mean())
        assert row[f"eval/{name}/reward_stderr"] == pytest.approx(errors[name])
        assert row[f"eval/{name}/reward/echo/mean_stderr"] == pytest.approx(errors[name])
        assert row[f"eval/{name}/pass@4_stderr"] == pytest.approx(sem(by_task.max() >= 0.1))
        assert f"eval/{name}/reward {row[f'eval/{name}/reward']:.3f} ± {errors[name]:.3f}" in shown
    assert row["eval/reward_stderr"] == pytest.approx(np.hypot(*errors.values()) / 2)


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean"])
def test_the_held_out_loss_has_a_standard_error(train, tmp_path, aggregation):
    """For two tasks it follows from each one's own loss and its share of the mean."""
    answers = {"a": ["1"], "b": ["2345"], "both": ["1", "2345"]}
    sets = []
    for name, texts in answers.items():
        file = tmp_path / f"{name}.jsonl"
        file.write_text("".join(f'{{"prompt": "{x}=", "answer": "{x}"}}\n' for x in texts))
        sets += named_sets(file, [name])
    (row,) = train(*ONLY_EVALUATE, "algorithm=sft", f"loss.aggregation={aggregation}", "reward=[]", *sets).metrics
    share = 2 / 7 if aggregation == "token_mean" else 1 / 2  # Each completion has an end token too.
    expected = 2 * share * (1 - share) * abs(row["eval/a/loss"] - row["eval/b/loss"])
    assert row["eval/both/loss_stderr"] == pytest.approx(expected, rel=1e-4) and "eval/loss_stderr" not in row


class ByStep(rlplug.Reward):
    """Peaks at step 1 on the source `trained`, and at step 2, far higher, on anything else."""

    def score_batch(self, turns, runtime):
        return [(runtime.step == 1) if turn.task.source == "trained" else 9 * (runtime.step == 2) for turn in turns]


MIXED = "task=mix task.sources.trained=file task.sources.trained.path={0} "
MIXED += "task.sources.other=file task.sources.other.path={1}"
NAMED = "eval.tasks.other=file eval.tasks.other.path={1}"


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        (NAMED, [3]),
        (f"{NAMED} trainer.best_metric=eval/other/reward", [2, 3]),
        (f"{MIXED} task.weights.other=0", [1, 3]),
        quick_if(False, MIXED, [2, 3]),
        quick_if(False, f"{MIXED} trainer.best_metric=eval/trained/reward trainer.best_mode=min", [3]),
    ],
)
def test_a_benchmark_chooses_the_best_checkpoint_only_if_it_is_named(toy, toy_file, tmp_path, options, kept):
    usual = [each for each in toy if not (each.startswith("task") and "mix" in options)]
    saving = "trainer.steps=3", "trainer.eval_every=1", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=1"
    sizes = "eval.limit=1", "trainer.prompts_per_step=1", "generator.max_new_tokens=1", "generator.group_size=2"
    (other := tmp_path / "other.jsonl").write_text("".join(f'{{"prompt": "{n}c", "answer": "c"}}\n' for n in range(60)))
    options = options.format(toy_file, other).split()
    rlplug.train(*usual, *saving, *sizes, *options, reward=ByStep(), run_dir=tmp_path / "run")
    assert list(checkpoints(tmp_path / "run")) == kept


@pytest.mark.parametrize(("split", "kept"), [("test", [3]), ("validation", [2, 3])])
def test_a_test_split_is_a_benchmark(toy, toy_file, tmp_path, split, kept):
    (data := tmp_path / "data").mkdir()
    (data / "train.jsonl").write_text(toy_file.read_text())
    (data / f"{split}.jsonl").write_text('{"prompt": "1c", "answer": "c"}\n')
    saving = "trainer.steps=3", "trainer.eval_every=1", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=1"
    options = f"task.path={data}", f"task.eval_split={split}", "generator.max_new_tokens=1"
    rlplug.train(*toy, *saving, *options, reward=ByStep(), run_dir=tmp_path / "run")
    assert list(checkpoints(tmp_path / "run")) == kept
    if split == "test":
        with pytest.raises(RlplugError, match="no best checkpoint"):
            rlplug.export(tmp_path / "run", tmp_path / "out", best=True)
    assert rlplug.component("task", "gsm8k").holds_out_test_split()
    assert not rlplug.component("task", "gsm8k", path=toy_file).holds_out_test_split()


@pytest.mark.parametrize(
    ("options", "best"),
    [
        ([], "step 4, with eval/reward -1.000"),
        (["trainer.best_metric=eval/reward", "trainer.best_mode=min"], "step 2, with eval/reward -9.000"),
    ],
)
def test_the_best_saved_step_is_named_and_exported(train, tmp_path, caplog, options, best):
    def peaks_between_checkpoints(completions, trainer_state):
        return [[0, 0, -9, 7, -1, -2][trainer_state.global_step]] * len(completions)

    caplog.set_level("INFO", "rlplug")
    saving = "trainer.steps=5", "trainer.eval_every=1", "trainer.checkpoint_every=2", "eval.limit=1"
    run = train(*saving, *options, "trainer.prompts_per_step=1", eval={"reward": peaks_between_checkpoints}).run_dir
    assert f"The best checkpoint is {best}." in caplog.text
    assert main(["export", str(run), str(tmp_path / "out"), "--best"]) == 0
    assert f"Exporting step-00000{best[5]} " in caplog.text
    with pytest.raises(RlplugError, match="is one checkpoint"):
        rlplug.export(checkpoints(run)[5], tmp_path / "other", best=True)


def test_a_best_metric_that_is_never_logged_is_refused_before_training(train, tmp_path):
    with pytest.raises(RlplugError, match=r"best_metric: 'eval/rewad'\. Did you mean eval/reward"):
        train("trainer.eval_every=1", "eval.limit=1", "trainer.best_metric=eval/rewad")
    assert not (tmp_path / "run0/rollouts").exists()
    with pytest.raises(RlplugError, match="never evaluates"):
        train("trainer.best_metric=eval/reward")
