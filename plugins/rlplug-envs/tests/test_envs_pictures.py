"""Pictures pass between the run and the worker process that holds a user's tools or environment."""

from pathlib import Path

import numpy as np
import pytest
import vision_families
from envs_helpers import loaded
from envs_pictures import paint
from helpers import flat_scores, turns_of

from rlplug.interfaces.images import images_in_ids
from rlplug.toolkit import AsyncWorker, ToolCall, images_in, without_images

SAMPLES = Path(__file__).with_name("envs_pictures.py")


def reds(images):
    return [image.open().getpixel((0, 0))[0] for image in images]


def test_a_tools_picture_arrives_whole_however_it_is_returned():
    worker = AsyncWorker("rlplug_envs.text.hosts:ToolHost", [f"{SAMPLES}:look"])
    try:
        results = {}
        for form in ("alone", "parts", "nested", "named"):
            results[form], succeeded = worker.call_now("run", 0, ToolCall("look", {"form": form}), 0, 40, timeout=60)
            assert succeeded
    finally:
        worker.close()
    assert [reds(images_in(text)) for text in results.values()] == [[1], [2], [3], []]
    shown = [without_images(text, "@") for text in results.values()]
    assert shown == ["@", "x" * 40 + "@", '{"found": "@"}', '[{"type": "image", "title": "a cat"}]']


def test_a_dialogue_sees_each_picture_in_its_turn(tmp_path):
    folder = vision_families.build("qwen3_vl", tmp_path)
    overrides = [f"model.name={folder}", "backend=torch", "backend.precision=fp32", "generator=dialogue"]
    overrides += [f"generator.env={SAMPLES}:Mirror", "generator.max_turns=3", "generator.max_new_tokens=4"]
    rows = [{"prompt": [{"role": "user", "content": "a"}], "image": paint(100)}]
    with loaded(*overrides, "generator.group_size=2", "reward=[]", task=rows) as runtime:
        turns = turns_of(runtime.rollout(runtime.tasks))
        scores = flat_scores(runtime, turns)
    assert len(turns) == 6
    for turn in turns:
        assert reds(images_in_ids(turn.prompt_ids)) == [101, 102, 103][: len(turn.path())]
    np.testing.assert_allclose(scores, np.concatenate([turn.sampler_logprobs for turn in turns]), atol=1e-4)


@pytest.mark.slow
def test_an_environment_written_for_trl_gets_and_adds_a_picture(tmp_path):
    overrides = [f"model.name={vision_families.build('qwen3_vl', tmp_path)}", "backend=torch", "reward=[]"]
    overrides += ["generator=environment", f"generator.env={SAMPLES}:Camera", "generator.max_new_tokens=2"]
    with loaded(*overrides, task=[{"prompt": "a", "image": paint(100)}]) as runtime:
        turns = turns_of(runtime.rollout(runtime.tasks))
    assert reds(images_in_ids(turns[0].prompt_ids)) == [100, 101]
