"""Discovery's refusals, events, and named policies."""

from dataclasses import dataclass

import numpy as np
import pytest
from helpers import final_weights
from safetensors.numpy import load_file

import rlplug
from rlplug import Group, Needs, Request, RlplugError
from rlplug.config.registry import registry

HEAD = "import rlplug\nfrom dataclasses import dataclass\n"


def offering(name, body="class Mine(rlplug.Selector): pass", hook="rlplug_selectors"):
    return f"{HEAD}{body}\n@rlplug.hookimpl\ndef {hook}(): return {{{name!r}: Mine}}\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip would."""

    def write(package, code):
        module = f"{package}_{tmp_path.name}".replace("-", "_")
        (tmp_path / f"{module}.py").write_text(code)
        (info := tmp_path / f"{package.replace('-', '_')}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[rlplug]\n{package} = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.cache_clear()

    yield write
    registry.cache_clear()


def test_two_packages_cannot_claim_one_name(install):
    install("first-one", offering("mine"))
    install("second-one", offering("mine"))
    with pytest.raises(RlplugError, match="first-one and second-one both register the selector 'mine'"):
        rlplug.configure()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import no_such_library", "no_such_library"),
        (offering("mine", hook="rlplug_selecters"), "unknown hook 'rlplug_selecters'"),
        (offering("mine", "class Mine(rlplug.Reward): pass"), "subclass of rlplug.Selector"),
        (offering("mine", "class Mine(rlplug.Selector):\n    size: int = 1"), "@dataclass"),
        (offering("mine", "class Mine(rlplug.Loss): pass", "rlplug_losses"), "must define compute"),
        (HEAD + "@rlplug.hookimpl\ndef rlplug_step_end(trainer): pass", "trainer"),
    ],
)
def test_a_broken_package_warns_and_stops_only_the_run_that_selects_it(install, caplog, code, cause):
    install("shaky", code)
    assert rlplug.configure().selector.kind == "selector"
    assert "shaky" in caplog.text and cause in caplog.text
    with pytest.raises(RlplugError, match="It may be in shaky, which failed to load"):
        rlplug.configure("selector=mine")


@pytest.mark.parametrize(
    ("needs", "message"), [(Needs(backend="other"), "backend=other"), (Needs(group_size=9), "9 or more")]
)
def test_an_impossible_combination_is_refused_before_a_model_loads(needs, message):
    class Demanding(rlplug.Selector):
        def needs(self):
            return needs

    with pytest.raises(RlplugError, match=f"Demanding.*{message}"):
        rlplug.train("model.name=/nowhere", selector=Demanding())


def test_events_let_a_component_watch_and_stop_a_run(train):
    events = []

    class Watcher(rlplug.Tracker):
        @rlplug.hookimpl
        def rlplug_run_start(self, runtime):
            events.append(("start", runtime.step))

        @rlplug.hookimpl
        def rlplug_evaluation(self, runtime, groups):
            runtime.log("tasks", len(groups))

        @rlplug.hookimpl
        def rlplug_step_end(self, runtime, metrics, groups):
            events.append((metrics["step"], len(groups), metrics.get("eval/tasks")))
            if runtime.step == 3:
                runtime.stop()

        @rlplug.hookimpl
        def rlplug_run_end(self, status):
            events.append(status)

    result = train("trainer.steps=9", "trainer.eval_every=2", "eval.limit=5", tracker=Watcher())
    assert events == [("start", 0), (0, 0, 5), (1, 4, None), (2, 4, 5), (3, 4, None), "finished"]
    assert [path.name for path in result.run_dir.glob("checkpoints/*")] == ["step-000003"]


def test_a_bug_in_a_component_keeps_its_traceback_and_names_it(train):
    class Buggy(rlplug.Reward):
        def score(self, turn):
            return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        train("task.shuffle=false", reward=Buggy())
    assert caught.value.__notes__[:2] == [
        "The task was row-1.",
        "This happened in the reward Buggy (from test_plugins).",
    ]


def test_each_named_policy_has_its_own_weights(tmp_path, backend, model):
    @dataclass
    class Pair(rlplug.Generator):
        def policies(self):
            return ["asker", "idler"]

        def generate(self, tasks, runtime):
            asks = [Request(task, runtime.encode(task.prompt), self.sampling, policy="asker") for task in tasks]
            return [Group(ask.task, runtime.sample([ask] * self.group_size)) for ask in asks]

    result = rlplug.train(
        f"model.name={model()}",
        backend,
        "trainer.steps=1",
        "trainer.eval_every=0",
        run_dir=tmp_path / "pair",
        generator=Pair(max_new_tokens=4),
        reward=lambda completion_ids: [sum(ids) for ids in completion_ids],
    )
    initial, name = load_file(model() / "model.safetensors"), "model.norm.weight"
    assert np.array_equal(final_weights(result, "policies/idler")[name], initial[name])
    assert not np.array_equal(final_weights(result, "policies/asker")[name], initial[name])
