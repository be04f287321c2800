"""reasoning-gym's real data sets and scorers."""

from collections import Counter
from contextlib import closing

import pytest
from helpers import make_turn, quick_if
from rlplug_reasoning_gym.reward import EXECUTING, is_inert
from rlplug_reasoning_gym.tasks import start_library

import rlplug
from rlplug import RlplugError

WITHOUT_AN_ANSWER = {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}
TRICKY = [
    "gsm_symbolic",
    "arc_agi",
    "game_of_life_halting",
    "prime_factorization",
    "ransom_note",
    "graph_color",
    *sorted(EXECUTING),
]


@pytest.fixture
def toy(toy, model):
    return [*(x for x in toy if not x.startswith("task")), f"model.name={model(max_position_embeddings=50_000)}"]


def loaded(start, names, *more, each=2):
    task = {"type": "reasoning_gym", "name": names, "size": each * len(names), "held_out": 0}
    return start("reward=reasoning_gym", *more, task=task)


def scores(runtime, pairs):
    turns = [make_turn(text=f"<answer>{answer}</answer>", task=task) for task, answer in pairs]
    return runtime.config.reward["reasoning_gym"].score_batch(turns, runtime), turns


@pytest.mark.parametrize("which", [quick_if(True, "tricky"), quick_if(False, "all")])
def test_a_data_sets_own_answer_scores_1_and_nonsense_0(start, which):
    with closing(start_library()) as library:
        names = TRICKY if which == "tricky" else library.call("names", timeout=300)
    runtime = loaded(start, names)
    assert {task.source for task in runtime.tasks} == set(names)
    assert {task.source for task in runtime.tasks if task.answer is None} == WITHOUT_AN_ANSWER & set(names)
    answered = [task for task in runtime.tasks if task.answer is not None]
    found = scores(runtime, [(task, task.answer) for task in answered])[0]
    assert [task.id for task, score in zip(answered, found, strict=True) if score != 1] == []
    found = scores(runtime, [(task, "no idea 98765") for task in runtime.tasks])[0]
    assert [task.id for task, score in zip(runtime.tasks, found, strict=True) if score] == []


def test_wrong_answers_that_a_scorer_gives_full_marks_score_0(start):
    wrong = {
        "coin_flip": lambda answer: "0.0" if float(answer) < 1 else "17",
        "complex_arithmetic": lambda answer: "nan",
        "number_sorting": lambda answer: f"[{', '.join(['NaN'] * len(answer.split(',')))}]",
        "gsm_symbolic": lambda answer: f"-{answer}",
        "letter_jumble": lambda answer: f"{answer} and so on",
        "spell_backward": lambda answer: f"{answer}x",
    }
    runtime = loaded(start, list(wrong), each=12)
    found = scores(runtime, [(task, wrong[task.source](task.answer)) for task in runtime.tasks])[0]
    assert {task.source for task, score in zip(runtime.tasks, found, strict=True) if score} == set()
    assert set(scores(runtime, [(task, task.answer) for task in runtime.tasks])[0]) == {1}


def test_an_answer_that_is_code_or_never_ends_is_wrong_and_costs_no_other(start, tmp_path):
    runtime = loaded(start, ["countdown"], "reward.reasoning_gym.timeout=1")
    task, writes = runtime.tasks[0], f"open('{tmp_path}/made', 'w')"
    found, turns = scores(runtime, [(task, writes), (task, "9**9**9**9"), (task, task.answer)])
    assert found == [0, 0, 1] and not (tmp_path / "made").exists()
    assert [turn.info.get("reasoning_gym/failure") for turn in turns] == ["it is code", "timeout", None]


def test_only_values_count_as_inert():
    assert all(map(is_inert, ["(3 + 4) * 2", "x**2/2 + sin(x) + C", "[['_', 'Q'], ['Q', '_']]", "1 0\n0 1", "2.5*x"]))
    assert not any(map(is_inert, ["(exec)('1')", "S('1')", "x.y", "[0 for x.y in [1]]", "ｅｘｉｔ()", "(lambda: 1)()"]))  # noqa: RUF001


def test_a_mix_follows_its_weights_holds_out_by_source_and_is_the_same_in_any_process(monkeypatch):
    def load(hash_seed):
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        options = {"name": ["chain_sum", "ransom_note"], "weights": {"chain_sum": 3}, "size": 40, "held_out": 5}
        return rlplug.configure(task={"type": "reasoning_gym", **options}).task.load()

    split = load("1")
    assert split == load("2") and split.by_source
    assert Counter(task.source for task in split.train) == {"chain_sum": 30, "ransom_note": 10}
    assert len(split.held_out) == 10 and not {str(x.prompt) for x in split.train} & {
        str(x.prompt) for x in split.held_out
    }


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(RlplugError, match="Did you mean chain_sum"):
        rlplug.configure("task=reasoning_gym", "task.name=chainsum").task.load()


@pytest.mark.slow
def test_the_recipe_learns(tmp_path):
    first, *_, last = rlplug.train("experiment=reasoning_gym", run_dir=tmp_path).series("eval/reward")
    assert last - first >= 0.2
