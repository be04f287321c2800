"""Users' own reward functions, in real worker processes."""

import json
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pyarrow
import pytest
from helpers import make_turn, rollouts
from pyarrow import parquet
from rewarded import reply, reward_runtime

from rlplug import Group, RlplugError, Task, configure
from rlplug.builtin.rewards.styles import STYLES
from rlplug.training.rewarding import reward_turns


@pytest.fixture
def function(tmp_path):
    """Writes a file that defines `score`, and returns the overrides that use it."""

    def write(code, style="trl"):
        (tmp_path / "mine.py").write_text(dedent(code))
        return ["reward=python", f"reward.python.function={tmp_path}/mine.py:score", f"reward.python.style={style}"]

    return write


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_trl_function_gets_what_trl_gives(train, function, tmp_path, prefix):
    (tmp_path / "sibling.py").write_text("BONUS = 10")
    (tmp_path / "rows.jsonl").write_text('{"prompt": [{"role": "user", "content": "hi"}], "level": 3, "answer": "007"}')
    code = f"""
        from sibling import BONUS
        {prefix}def score(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **rest):
            assert prompts[0] == [dict(role="user", content="hi")] and rest == dict(answer=["007"] * 16)
            log_metric("left", trainer_state.max_steps - trainer_state.global_step)
            log_extra("size", [len(ids) for ids in completion_ids])
            return [BONUS * n + len(chat[0]["content"]) for chat, n in zip(completions, level)]
    """
    result = train(*function(code), f"task.path={tmp_path}/rows.jsonl")
    assert all(t["reward"] == 30 + len(t["text"]) and t["info"] == {"size": len(t["ids"])} for t in rollouts(result))
    assert result.series("reward/python/left") == [2, 1]


def test_plain_prompts_give_plain_completions_and_arrays_are_accepted(train, function):
    code = "import numpy\ndef score(completions): return numpy.array([len(text.strip('')) for text in completions])"
    assert all(turn["reward"] == len(turn["text"]) for turn in rollouts(train(*function(code))))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return {}['key']", r"'python' failed on tasks row-1, row-2.*KeyError: 'key' \(.*mine.py, line 3\)"),
        ("return [1.0]", r"'python' returned 1 scores for 16 completions \(tasks row-1"),
        ("return 1.0", "'python' returned 1.0 for 16 completions"),
        ("pass", "'python' returned None for 16 completions .tasks row-1"),
        ("return [float('inf')] * 16", "'python' gave inf on task row-1"),
        ("raise SystemExit(0)", "'python' failed on tasks row-1.*SystemExit: 0"),
        ("os._exit(7)", "'python' failed on tasks row-1.*status 7"),
    ],
)
def test_a_faulty_function_is_named_with_its_tasks(function, body, message):
    turns = [make_turn(task=Task(f"row-{1 + index // 4}", "p")) for index in range(16)]
    with (
        reward_runtime(*function(f"import os\ndef score(**columns):\n    {body}")) as runtime,
        pytest.raises(RlplugError, match=message),
    ):
        reward_turns(turns, runtime.config.reward, runtime)


def test_a_function_that_fails_for_want_of_answers_points_to_their_key(train, function, tmp_path):
    (rows := tmp_path / "capitals.csv").write_text("prompt,capital\n" + "".join(f"{n},a\n" for n in range(20)))
    run = [*function("def score(answer): return [1 / (len(gold) - 1) for gold in answer]"), f"task.path={rows}"]
    with pytest.raises(RlplugError, match=r"(?s)NoneType.*given no answers.*task\.answer_key"):
        train(*run)
    with pytest.raises(RlplugError, match="ZeroDivisionError") as caught:
        train(*run, "task.answer_key=capital")
    assert "answer_key" not in str(caught.value)


def golds_given(task, runtime):
    """What a function gets as the gold answer under TRL's, mlx-lm-lora's, verl's and OpenRLHF's convention."""
    runtime.decode = lambda ids, special: ""
    calls = {name: style.build_call([make_turn(task=task)], runtime) for name, style in STYLES.items()}
    answers = calls["trl"].kwargs["answer"] + calls["mlx_lm_lora"].kwargs["answer"]
    return [*answers, calls["verl"].kwargs["ground_truth"], *calls["openrlhf"].args[2]]


@pytest.mark.parametrize("where", ["task", "task.sources.b", "eval.tasks.b"])
@pytest.mark.parametrize("options", [["answer_key=final"], ["prompt_key=chat", "last_turn=answer"]])
def test_a_function_gets_the_answer_that_the_tasks_own_source_names(tmp_path, where, options):
    chat = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "7"}]
    row = {"question": "q", "chat": chat, "final": "7", "answer": "x", "label": "y", "other": "z"}
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(row | {"reward_model": {"ground_truth": "w"}}))
    overrides = [f"{where}=file", f"{where}.path={rows}", *(f"{where}.{option}" for option in options)]
    if where != "task":
        other = where.replace(".b", ".a")
        overrides = [f"{other}=file", f"{other}.path={rows}", f"{other}.answer_key=other", *overrides]
    if where == "task.sources.b":
        overrides.insert(0, "task=mix")
    with reward_runtime(*overrides, "reward=length", evaluating=where.startswith("eval")) as runtime:
        source = runtime.config.eval.tasks.get("b", runtime.config.task)
        assert golds_given(source.load_for_evaluation()[-1], runtime) == ["7"] * 4


def test_a_mistyped_function_is_refused_before_anything_runs(function, tmp_path):
    with pytest.raises(RlplugError, match="Did you mean scores"):
        configure(*function("def scores(): pass"))
    with pytest.raises(RlplugError, match="line 1"):
        configure(*function("def score(:"))
    with pytest.raises(RlplugError, match=r"Did you mean .*mine\.py"):
        configure("reward=python", f"reward.python.function={tmp_path}/mien.py:score")


def test_a_file_that_cannot_be_imported_says_why(train, function):
    with pytest.raises(RlplugError, match=r"cannot load .*No module named 'missing_library'"):
        train(*function("import missing_library\ndef score(): pass"))


@pytest.fixture
def verl_file(tmp_path):
    row = {"data_source": "mine", "prompt": [{"role": "user", "content": "hi"}], "ability": "math"}
    row |= {"reward_model": {"style": "rule", "ground_truth": ["4", "four"]}, "extra_info": {"index": 7}}
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "verl.parquet")
    return f"task.path={tmp_path}/verl.parquet"


@pytest.mark.parametrize("prefix", ["", pytest.param("async ", marks=pytest.mark.slow)])
def test_a_verl_function_on_a_verl_file(train, function, verl_file, prefix):
    code = f"""
        {prefix}def score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
            assert (data_source, ground_truth) == ("mine", ["4", "four"])
            assert (extra_info["index"], extra_info["num_turns"]) == (7, 2)
            return dict(score=len(solution_str) + bonus, acc=True, note="fine")
    """
    result = train(*function(code, "verl"), verl_file, "reward.python.kwargs.bonus=10")
    assert all(
        t["reward"] == len(t["text"]) + 10 and t["info"] == {"acc": True, "note": "fine"} for t in rollouts(result)
    )
    assert result.series("reward/python/acc") == [1, 1]


def test_a_verl_batch_function(train, function, verl_file):
    code = "def score(data_sources, solution_strs, ground_truths, extra_infos): return list(map(len, solution_strs))"
    assert all(
        turn["reward"] == len(turn["text"]) for turn in rollouts(train(*function(code, "verl_batch"), verl_file))
    )


def test_an_mlx_lm_lora_function(train, function):
    code = "def score(prompts, completions, answer, types): return [c.count(a) for c, a in zip(completions, answer)]"
    turns = rollouts(train(*function(code, "mlx_lm_lora"), "task.chat=true"))
    assert all(turn["reward"] == turn["text"].count(turn["task"]["answer"]) for turn in turns)


@pytest.mark.parametrize("prefix", ["", pytest.param("async ", marks=pytest.mark.slow)])
def test_an_openrlhf_function_trains_on_rewards_and_filters_on_scores(train, function, tmp_path, prefix):
    (tmp_path / "rows.jsonl").write_text('{"input": "hi", "label": "7"}')
    code = f"""
        import numpy
        {prefix}def score(a, b, c):
            assert (b, c) == (["<s>u:hi<eot>a:"], ["7"]) and len(a) == 1 and a[0].startswith(b[0])
            return dict(rewards=numpy.array([len(a[0])]), scores=numpy.ones(1), extra_logs=dict(dummy=numpy.ones(1)))
    """
    options = f"task.path={tmp_path}/rows.jsonl", "task.chat=true", "selector=informative", "trainer.steps=1"
    result = train(*function(code, "openrlhf"), *options)
    assert len({turn["reward"] for turn in rollouts(result)}) > 1
    assert result.series("skipped") == result.series("reward/python/dummy") == [1]


def test_a_users_function_can_use_math_verifys_alarm_when_training_runs_in_a_thread(train, function):
    """In other trainers that alarm has failed off the main thread, and every score has become 0."""
    code = "from math_verify import parse, verify\ndef score(**_): return float(verify(parse('$1/2$'), parse('0.5')))"
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(train, *function(code, "verl")).result().series("reward/mean") == [1, 1]


def scores(overrides, *texts):
    with reward_runtime(*overrides) as runtime:
        return runtime.config.reward["python"].score_batch([reply(text, "4") for text in texts], runtime)


@pytest.mark.parametrize("package", [True, False])
def test_a_file_may_import_its_neighbours_relatively(tmp_path, package):
    (folder := tmp_path / "open_r1" / "utils").mkdir(parents=True)
    (folder / "code.py").write_text("from ..configs import BONUS")
    (folder.parent / "configs.py").write_text("BONUS = 10")
    (file := folder.parent / "rewards.py").write_text(
        "from .utils.code import BONUS\ndef score(completions): return [BONUS + len(text) for text in completions]"
    )
    if package:
        (folder.parent / "__init__.py").touch()
    assert scores(["reward=python", f"reward.python.function={file}:score"], "a", "bb") == [11, 12]


def test_a_file_may_spawn_a_process_pool(tmp_path):
    code = """
        import multiprocessing
        def one(text): return len(text)
        def score(completions):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.map(one, completions)
    """
    (file := tmp_path / "spawning.py").write_text(dedent(code))
    assert scores(["reward=python", f"reward.python.function={file}:score"], "a", "bb") == [1, 2]


@pytest.mark.parametrize(
    "code",
    [
        "def score(answer='x', scale=1):\n  return lambda completions, bonus: [scale * len(answer) + bonus]",
        "def score(scale):\n  async def made(completions, bonus): return [scale + bonus]\n  return made",
        "class score:\n  def __init__(self, scale): self.s = scale\n  def __call__(s, bonus): return [s.s + bonus]",
    ],
)
def test_a_factory_gets_the_kwargs_that_it_names_and_no_column(function, code):
    assert scores([*function(code), "reward.python.kwargs.scale=3", "reward.python.kwargs.bonus=10"], "a") == [13]


@pytest.mark.parametrize(
    ("code", "style", "hint"),
    [
        ("def score(data_source, solution_str, ground_truth): return 1.0", "trl", r"reward\.python\.style=verl\."),
        ("def score(solution_str='', **kwargs): return 1.0", "trl", r"style=verl\."),
        ("def score(queries, prompts, labels): return {}", "trl", "style=openrlhf"),
        ("def score(completions): return [1.0]", "verl", "style=trl"),
        ("def score(size): return len", "trl", r"factory.*reward\.python\.kwargs"),
        ("def score(**options): return lambda completions: [1]", "trl", "factory, it must name its parameters"),
    ],
)
def test_a_function_of_another_kind_gets_a_hint(function, code, style, hint):
    with pytest.raises(RlplugError, match=hint):
        scores(function(code, style), "a")


def test_verls_accuracy_decides_pass_at_k(function):
    code = "def score(solution_str, ground_truth): return dict(score=1.5, acc=solution_str == ground_truth)"
    turns = [reply("4", "4"), reply("5", "4")]
    with reward_runtime(*function(code, "verl")) as runtime:
        runtime.config.reward["python"].score_batch(turns, runtime)
    assert Group(turns[0].task, turns).passed() == [True, False]


def test_a_functions_metrics_and_notes_cannot_spoil_the_runs_own(train, function):
    code = """
        def score(completions, log_metric, log_extra):
            log_metric("mean", 100)
            log_extra("notes", [{(1, 2): float("nan"), "set": {3}}] * len(completions))
            return [1.0] * len(completions)
    """
    result = train(*function(code), "trainer.steps=1")
    assert (result.series("reward/python/mean"), result.series("reward/python/extra/mean")) == ([1], [100])
    line = (result.run_dir / "rollouts/step-000001.jsonl").read_text().splitlines()[0]
    assert json.loads(line, parse_constant=pytest.fail)["info"] == {"notes": {"(1, 2)": None, "set": "{3}"}}


@pytest.mark.parametrize(
    "code",
    [
        "def score(completions, max_len=1): return [max_len]",
        "def score(completions): return [1]",
        "def score(max_len=1): return lambda completions, **kwargs: [max_len]",
    ],
)
def test_a_misspelt_name_in_kwargs_is_refused(function, code):
    with pytest.raises(RlplugError, match=r"reward\.python\.kwargs\.maxlen is no parameter"):
        scores([*function(code), "reward.python.kwargs.maxlen=9"], "a")


def test_a_function_may_read_any_other_name_from_its_kwargs(function):
    code = "def score(completions, answer, min_len=1, **kwargs): return [kwargs['answers'] + kwargs['max_len']]"
    assert scores([*function(code), "reward.python.kwargs.answers=2", "reward.python.kwargs.max_len=9"], "a") == [11]


def test_a_function_may_use_up_the_row_of_each_completion(function):
    code = """
        def score(prompts, nums):
            return [len(prompt.pop()["content"]) + left.pop() for prompt, left in zip(prompts, nums)]
    """
    task = Task("t", [{"role": "user", "content": "q"}], data={"nums": [1, 7]})
    with reward_runtime(*function(code)) as runtime:
        assert runtime.config.reward["python"].score_batch([make_turn(task=task) for _ in "ab"], runtime) == [8, 8]
