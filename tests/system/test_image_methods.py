"""Methods that know nothing of images train on them, and what they train loads in transformers."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from helpers import quick_if
from vision_families import build, picture

import rlplug
from rlplug import RlplugError, Split, Task
from rlplug.backends.causal_lm import CausalLM
from rlplug.interfaces.images import images_in_ids
from rlplug.interfaces.settings import Eval
from rlplug.toolkit import images_in, read_rollouts
from rlplug.training.data import load_tasks

ONE_TILE = "model.processor_kwargs.do_image_splitting=false"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build("idefics3", tmp_path_factory.mktemp("idefics3"), max_position_embeddings=2048)


@pytest.fixture
def toy(toy, folder, tmp_path):
    """Eight rows that differ only in their pictures."""
    rows = []
    for number in range(8):
        (tmp_path / f"{number}.png").write_bytes(picture(number).read())
        row = {"prompt": [{"role": "user", "content": "a"}], "image": f"{number}.png", "answer": "b"}
        rows.append(row | {"chosen": "b", "rejected": "c", "privileged_context": "b"})
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [*toy, f"model.name={folder}", ONE_TILE, f"task.path={tmp_path / 'rows.jsonl'}", "task.eval_fraction=0"]


@pytest.mark.parametrize(
    "method",
    [
        quick_if(method == "algorithm=distill teacher=self", method)
        for method in (
            "algorithm=sft task.completion_key=chosen",
            "algorithm=dpo",
            "algorithm=ppo",
            "algorithm=distill teacher=self",
            "algorithm=gkd teacher=local teacher.name={folder}",
            "algorithm=c3 generator.group_size=8",
            "generator=branching",
            "trainer.max_lag=2",
            "trainer.max_lag=2 backend=mlx",
        )
    ],
)
def test_each_turn_holds_its_tasks_image_and_trains(train, folder, method):
    result = train(
        *method.format(folder=folder).split(), **({"reward": []} if "sft" in method or "dpo" in method else {})
    )
    turns = [turn for group in read_rollouts(result.run_dir, 2) for turn in group.turns]
    assert turns
    for turn in turns:
        assert images_in_ids(turn.prompt_ids) == images_in(turn.task.prompt) != []
    assert np.isfinite(result.series("grad_norm")).all()
    assert result.metrics[-1]["tokens/trained"] > 0


def test_a_teacher_reads_the_images_as_the_policy_does(start, folder):
    runtime = start("algorithm=distill", "teacher=local", f"teacher.name={folder}")
    turns = [turn for group in runtime.rollout(runtime.tasks[:2]) for turn in group.turns]
    theirs = runtime.teacher().logprobs(turns)
    for turn in turns:
        np.testing.assert_allclose(theirs[turn], turn.sampler_logprobs, atol=1e-4)


def changed_copy(folder, copy, **pixels):
    """The same model, with other settings of its processor."""
    file = shutil.copytree(folder, copy) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | pixels))
    return copy


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ("algorithm=distill teacher=local teacher.name={text}", "for teacher: .*no vision tower"),
        ("reward=model reward.model.name={text}", "for reward.model: .*cannot see the images"),
        ("reward=judge reward.judge.model={text} reward.judge.rubric=a", "no vision tower.*show_images=false"),
        ("backend=mlx", r"needs mlx_vlm.*\[mlx-vlm\]"),
    ],
)
def test_what_could_not_see_the_images_is_refused_before_any_weights_load(
    start, model, folder, tmp_path, monkeypatch, overrides, problem
):
    monkeypatch.setitem(sys.modules, "mlx_vlm", None)
    without_weights = shutil.copytree(folder, tmp_path / "policy")
    (without_weights / "model.safetensors").write_bytes(b"")
    with pytest.raises(RlplugError, match=problem):
        start(f"model.name={without_weights}", *overrides.format(text=model()).split())


@pytest.mark.parametrize("reader", ["teacher.name", "model.reference"])
def test_a_reader_that_makes_a_third_of_the_tokens_does_not_take_one_image_for_three(train, toy, tmp_path, reader):
    toy.remove(ONE_TILE)
    policy = build("qwen2_5_vl", tmp_path / "policy")
    other = changed_copy(policy, tmp_path / "other", size={"shortest_edge": 64, "longest_edge": 256})
    method = ["algorithm=distill", "teacher=local"] if reader == "teacher.name" else ["loss.kl.coef=0.1"]
    with pytest.raises(RlplugError, match=r"other tokens of an image .* 2 in place of 6"):
        train(f"model.name={policy}", f"{reader}={other}", *method)


def test_a_rank_gives_the_reference_the_policys_processor(folder):
    policy = CausalLM(name=str(folder), processor_kwargs={"do_image_splitting": False})
    as_a_rank = SimpleNamespace(load_language_model=lambda model, critic: replace(model))  # It gets only the options.
    assert policy.load_frozen(as_a_rank).text.images.ids(picture(0)) == policy.text.images.ids(picture(0))


def test_a_plugins_image_parts_become_tags_for_all_that_read_its_tasks():
    class Pictures(rlplug.TaskSource):
        def load(self):
            parts = [{"type": "image", "image": picture(0).open()}, {"type": "text", "text": "a"}]
            return Split([Task("t", [{"role": "user", "content": parts}])])

    (task,) = load_tasks(Pictures(), Eval()).train
    assert task.prompt == [{"role": "user", "content": f"{picture(0)}a"}]


def test_in_self_play_the_solver_sees_the_picture_that_the_problem_is_about(start):
    runtime = start("algorithm=self_play", "generator.proposer='{}'", "generator.solver='{}'")
    (group,) = runtime.rollout(runtime.tasks[:1])
    assert {turn.role for turn in group.turns} == {"proposer", "solver"}
    for turn in group.turns:
        assert images_in_ids(turn.prompt_ids) == images_in(group.task.prompt)


@pytest.mark.parametrize("adapter", [False, quick_if(False, True)])
def test_an_export_and_its_processor_give_the_trained_log_probs_in_transformers(train, adapter, tmp_path):
    result = train("model.lora.rank=4", "trainer.lr=1e-2", "trainer.steps=1")
    rlplug.export(result.run_dir, tmp_path / "out", adapter=adapter, dtype="float32")
    resumed = train("model.lora.rank=4", "trainer.lr=1e-2", "resume=true", run_dir=result.run_dir)
    turn = read_rollouts(resumed.run_dir, 2)[0].turns[0]

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    (image,) = images_in(turn.task.prompt)
    chat = [{"role": "user", "content": [{"type": "image", "image": image.open()}, {"type": "text", "text": "a"}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    with torch.no_grad():
        logits = model(**processor.apply_chat_template(chat, **options)).logits[0, -1]
    assert logits.log_softmax(-1)[turn.ids[0]].item() == pytest.approx(turn.sampler_logprobs[0], abs=1e-4)
