"""Two real processes over gloo, on loopback."""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections import defaultdict

import numpy as np
import on_processes
import pytest
import torch
from families import save_family
from helpers import (
    ROOT,
    Echo,
    assert_close,
    final_weights,
    forest,
    quick_if,
    rollouts,
    saved_weights,
    timeless,
    turns_of,
)
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

import rlplug
from rlplug.runs.folder import RunFolder

pytestmark = pytest.mark.xdist_group("torchrun")
shards = pytest.mark.parametrize("shard", ["false", "true"], ids=["replicated", "sharded"])


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        loopback = ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    return [*map(str, [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *loopback, *arguments])]


@pytest.fixture(scope="module")
def toy(toy):
    """On GPUs only if there is one for each process."""
    return toy if torch.cuda.device_count() >= 2 else [*toy, "backend.device=cpu"]


def finished_runs(folder, toy, slow):
    """A function from a run's name to its result. One torchrun takes them all, since it is slow to start."""
    uneven = on_processes.Uneven(group_size=5, max_new_tokens=6, temperature=0.8)
    plain = [option for option in toy if not option.startswith("generator.")]
    rlplug.train(*plain, "trainer.steps=3", generator=uneven, reward=Echo(), run_dir=folder / "recorded")
    for name in on_processes.SCENARIOS:
        if (name in on_processes.SLOW_SCENARIOS) == slow:
            on_processes.train(folder, name, name, *toy)
    if slow:
        for family in {family for family, _ in on_processes.DECODED.values()}:
            save_family(folder / family, family)
    else:
        for shard in ("false", "true"):
            on_processes.train(folder, "critic", f"from-one-{shard}", *toy, "+trainer.steps=2")
    program = torchrun(ROOT / "tests/on_processes.py", "slow" if slow else "quick", folder, *toy)
    done = subprocess.run(program, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]
    return lambda name: rlplug.Result(folder / name, RunFolder(folder / name).metrics())


@pytest.fixture(scope="module")
def runs(tmp_path_factory, toy):
    return finished_runs(tmp_path_factory.mktemp("runs"), toy, slow=False)


@pytest.fixture(scope="module")
def slow_runs(tmp_path_factory, toy):
    return finished_runs(tmp_path_factory.mktemp("slow_runs"), toy, slow=True)


def changes(result, start):
    found = {}
    for folder in max(result.run_dir.glob("checkpoints/step-*")).glob("*/*"):
        original = "default" if folder.parent.name == "copies" else folder.name
        before = saved_weights(start.run_dir / "start-0" / original)
        found[folder.name] = {name: x - before[name] for name, x in saved_weights(folder).items()}
    return found


def assert_same_training(result, expected):
    for learner, changed in changes(expected, expected).items():
        for name, change in changes(result, expected)[learner].items():
            # A change may be only a few of float32's steps at its weight, so one step is allowed.
            assert np.linalg.norm(change - changed[name]) <= 1e-4 * np.linalg.norm(changed[name]) + 2**-23, name
    for row, wanted in zip(timeless(result.metrics), timeless(expected.metrics), strict=True):
        assert row == pytest.approx(wanted, rel=1e-3, abs=1e-5)


def assert_same_gradients(result, expected, updates):
    """In each update, of which there are at least so many."""
    ours, theirs = defaultdict(dict), defaultdict(dict)
    for found, run in ((ours, result), (theirs, expected)):
        for key, gradient in np.load(run.run_dir / "gradients.npz").items():
            found[key.rpartition("/")[0]][key] = gradient
    assert ours.keys() == theirs.keys() and len(theirs) >= updates
    for update, wanted in theirs.items():
        if any(map(np.any, wanted.values())):
            assert_close(ours[update], wanted, 1e-4)
        else:
            assert not any(map(np.any, ours[update].values()))


@shards
@pytest.mark.parametrize(
    "scenario", [quick_if(name not in on_processes.SLOW_SCENARIOS, name) for name in on_processes.SCENARIOS]
)
def test_two_processes_train_as_one_does(request, scenario, shard):
    runs = request.getfixturevalue("slow_runs" if scenario in on_processes.SLOW_SCENARIOS else "runs")
    one, two = runs(scenario), runs(f"{scenario}-{shard}")
    assert RunFolder(two.run_dir).info()["hardware"]["processes"] == 2
    assert [turn["ids"] for turn in rollouts(two)] == [turn["ids"] for turn in rollouts(one)]
    assert_same_gradients(two, one, updates=3)
    assert_same_training(two, one)


@pytest.mark.slow
def test_a_moving_average_resumes_from_its_shards(slow_runs):
    whole, resumed = slow_runs("average-true"), slow_runs("average-resumed")
    np.testing.assert_equal(final_weights(resumed, "copies/teacher"), final_weights(whole, "copies/teacher"))


@pytest.mark.slow
def test_edited_weights_reach_the_other_process_and_shards_are_refused(slow_runs, toy, tmp_path):
    one, two = on_processes.with_edits(tmp_path, "edited", *toy), slow_runs("edited")
    assert [turn["ids"] for turn in rollouts(two)] == [turn["ids"] for turn in rollouts(one)]
    assert_close(final_weights(two), final_weights(one))
    assert "backend.shard=false" in (two.run_dir.parent / "refusal.txt").read_text()


def test_the_scenarios_meet_their_conditions(runs):
    assert 0 < np.mean(runs("uneven_and_tied").series("groups/tied")) < 1
    assert max(runs("critic").series("advantage/kl_coef")) > 0
    assert max(runs("refill").series("groups/uninformative")) > 0


@pytest.mark.slow
def test_so_do_the_slow_ones(slow_runs):
    assert max(slow_runs("one_turn").series("tokens/trained")) <= 6, "so a process has no turn in an update"
    assert len(set(slow_runs("controller").series("kl_coef"))) == 3


@pytest.mark.parametrize(
    ("fixture", "scenario", "precision", "shard"),
    [quick_if(n == 0, "slow_runs" if n else "runs", *case) for n, case in enumerate(on_processes.IN_16_BITS)],
)
def test_two_processes_train_in_16_bits_as_one_does(request, fixture, toy, scenario, precision, shard):
    """They split the turns into other micro-batches, each of whose gradients is rounded."""
    runs = request.getfixturevalue(fixture)
    two = runs(name := f"{scenario}-{precision}-{shard}")
    one = on_processes.train(two.run_dir.parent, scenario, f"{name}-one", *toy, f"backend.precision={precision}")
    for learner, expected in changes(one, one).items():
        assert_close(as_one(changes(two, one)[learner]), as_one(expected), 0.1)
    # Later updates start from weights that already differ.
    ours, theirs = ({k: x for k, x in np.load(r.run_dir / "gradients.npz").items() if "/0/" in k} for r in (two, one))
    assert_close(ours, theirs, 0.03)


def as_one(arrays):
    return {"all": np.concatenate([arrays[name].ravel() for name in sorted(arrays)])}


@pytest.mark.slow
def test_replicas_follow_muon_and_sharded_momentum_resumes(slow_runs, toy):
    """Muon iterates in bfloat16, where the last digits of a summed gradient can tip a rounding."""
    one = on_processes.train(slow_runs("muon").run_dir.parent, "uneven_and_tied", "muon-one", *toy, on_processes.MUON)
    assert_close(changes(slow_runs("muon"), one)["default"], changes(one, one)["default"], 0.1)
    np.testing.assert_equal(final_weights(slow_runs("sgd-resumed")), final_weights(slow_runs("sgd-true")))


@shards
def test_two_processes_round_as_one_does(runs, toy, shard):
    """On the same weights, the scores of a micro-batch, the samples and an export are equal bit for bit."""
    folder = runs("recorded").run_dir.parent
    expected = on_processes.scores_after_moving(folder, f"scores-one-{shard}", *toy)
    np.testing.assert_equal(dict(np.load(folder / f"scores-{shard}/scores.npz")), expected)
    ours, theirs = (folder / name / "export/model.safetensors" for name in (f"scores-{shard}", f"scores-one-{shard}"))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("case", on_processes.DECODED)
def test_a_sharded_rank_decodes_as_a_lone_process_does(slow_runs, toy, case):
    """The two take the same kernels, or their log-probs would differ in the last digits."""
    folder = slow_runs("recorded").run_dir.parent
    options = on_processes.decoded_options(folder, case)
    expected = on_processes.scores_after_moving(folder, f"{case}-one", *toy, *options)
    np.testing.assert_equal(np.load(folder / f"decoded-{case}/scores.npz")["sampled"], expected["sampled"])


@shards
def test_a_checkpoint_resumes_at_another_process_count_and_exports(runs, toy, shard, tmp_path):
    assert_same_training(runs(f"from-one-{shard}"), runs("critic"))
    folder = runs(f"for-one-{shard}").run_dir
    assert_same_training(on_processes.train(folder.parent, "critic", folder.name, *toy, "resume=true"), runs("critic"))
    trained = runs(f"refill-{shard}")
    exported = AutoModelForCausalLM.from_pretrained(rlplug.export(trained.run_dir, tmp_path / "out"))
    for name, weight in final_weights(trained).items():
        assert torch.equal(exported.get_parameter(name), torch.tensor(weight))


@pytest.mark.parametrize("processes", [2, 3])
def test_a_round_gives_each_process_about_as_many_tokens(start, processes):
    from types import SimpleNamespace

    from rlplug.backends.prefix_tree import Tree, inputs
    from rlplug.backends.torch.distributed.data_parallel import DistributedNetwork

    engine = SimpleNamespace(group=SimpleNamespace(size=processes), rank=SimpleNamespace())
    engine.rank.networks = [start().policy("default").network]
    turns = [turn for seed in range(4) for turn in turns_of(forest(seed, temperature=1.0))]
    for budget in (150, 4096):
        rounds = DistributedNetwork(engine, 0, ()).split(turns, budget)
        sizes = [len(Tree.of([inputs(turn) for turn in part]).tokens) for each in rounds for part in each.parts]
        assert len(sizes) == processes * len(rounds) and max(sizes) <= min(budget, 1.2 * np.mean(sizes))
        assert sorted(map(id, turns)) == sorted(id(turn) for each in rounds for turn in each)


KILLS = """
import os, pathlib

def score(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        pathlib.Path("waiting").touch()
        while not pathlib.Path("killed").exists():
            pass
    return [sum(ids) for ids in completion_ids]
"""


def test_a_killed_process_ends_the_run_with_the_cause_and_it_resumes(toy, train, tmp_path):
    (tmp_path / "kills.py").write_text(KILLS)
    options = "reward=python", f"reward.python.function={tmp_path}/kills.py:score", "trainer.checkpoint_every=1"
    options += "reward.python.timeout=0", "trainer.steps=3", f"run_dir={tmp_path}/out"
    program = torchrun("--monitor-interval", 3, "-m", "rlplug", "train", *toy, *options, "backend.shard=true")
    with subprocess.Popen(program, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
        try:
            while not (tmp_path / "waiting").exists():
                assert run.poll() is None, run.stderr.read()
                time.sleep(0.1)
            children = subprocess.check_output(["pgrep", "-P", str(run.pid)], text=True).split()
            os.kill(max(map(int, children)), signal.SIGKILL)
            (tmp_path / "killed").touch()
            errors = run.communicate(timeout=60)[1]
        finally:
            run.terminate()
    assert run.returncode == 1 and "SIGKILL" in errors
    assert json.loads((tmp_path / "out/run.json").read_text())["status"] != "finished"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        assert rlplug.train(*toy, *options, "resume=true").series("step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("backend=mlx", "runs in one process"),
        ("-m seed=0,1", "starts its own processes"),
        ("trainer.max_lag=2", "needs servers that sample"),
    ],
)
def test_what_cannot_run_under_torchrun_says_so(toy, monkeypatch, capsys, arguments, message):
    from rlplug.cli import main

    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["train", *toy, *arguments.split()]) == 1 and message in capsys.readouterr().err


def test_each_rank_writes_its_own_rows_and_any_process_reads_them(runs, toy, tmp_path):
    run = shutil.copytree(runs("refill-true").run_dir, tmp_path / "run")
    policy = max(run.glob("checkpoints/step-*")) / "policies/default"
    for kind in ("weights", "optimizer"):
        sizes = [sum(file.stat().st_size for file in policy.glob(f"{kind}/shard-0000{rank}*")) for rank in (1, 2)]
        assert (policy / f"{kind}.safetensors").stat().st_size < 1000 < sizes[0] == pytest.approx(sizes[1], rel=0.1)
    shutil.rmtree(policy / "optimizer")  # As users do, to save space.
    exported = rlplug.export(run, tmp_path / "out", "backend=mlx")
    np.testing.assert_equal(load_file(exported / "model.safetensors"), saved_weights(policy))
    min(policy.glob("weights/shard-00001*")).unlink()
    with pytest.raises(rlplug.RlplugError, match="lacks rows"):
        saved_weights(policy)
    with pytest.raises(rlplug.RlplugError, match=r"shard-00001.* is missing"):
        rlplug.export(policy.parents[1], tmp_path / "again")


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "granitemoehybrid"])
def test_a_model_to_be_sharded_leaves_its_matrices_in_16_bits_and_rounds_nothing(start, tmp_path, family):
    folder = save_family(tmp_path / "float32", family, published=False)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    config = start(f"model.name={folder}", "backend.device=cpu").config
    whole, mapped = (config.backend.engine.load_transformer(config.model, False, shard) for shard in (False, True))
    weights = list(mapped.model.parameters())
    assert mapped.shares_prefixes and sum(x.nbytes for x in weights) < 2.1 * sum(x.numel() for x in weights)
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        ours, theirs = ({name: x.float() for name, x in tensors(network.model)} for network in (mapped, whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    replaced = [weakref.ref(weight) for weight in weights]
    for module in mapped.model.modules():
        module._parameters.clear()
    del weights, ours
    gc.collect()
    assert not any(weight() is not None for weight in replaced), "only the modules may hold what FSDP replaces"
