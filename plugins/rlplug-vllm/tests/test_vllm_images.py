"""Images, on a server that expands markers with transformers' processor, as vLLM does.

test_vllm_really_started.py has the real one.
"""

import base64
import io
from dataclasses import replace
from functools import cache

import PIL.Image
import pytest
import tiny
from helpers import TASK, quick_if
from json_server import servers
from vision_families import FAMILIES, picture, reference_processor
from vllm_helpers import vision_model

from rlplug import Request, RlplugError, Sampling, Stop, configure

WIDE, TALL = picture(0, 40, 16), picture(1, 16, 24)
CHAT = [{"role": "user", "content": f"look\n{WIDE}{TALL}\nat {WIDE}"}]
ANSWERS = {"data": [{"id": "base", "root": "base"}], "success": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda family: vision_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def load(start, folders):
    """`load(family, spoil, **settings)` is a run on a server with these settings, whose ids pass through `spoil`."""

    def begin(family, spoil=lambda ids: ids, **settings):
        processor = reference_processor(folders(family), **settings)

        def answer(body):
            choice = {"finish_reason": "stop", "token_ids": [tiny.EOS], "logprobs": {"token_logprobs": [-4.0]}}
            if not body or "content_parts" not in body:
                return ANSWERS | {"choices": [choice], "weight_version": None}
            files = [base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"]]
            pictures = [PIL.Image.open(io.BytesIO(file)) for file in files]
            assert [each.tobytes() for each in pictures] == [each.open().tobytes() for each in (WIDE, TALL, WIDE)]
            text = processor.tokenizer.decode(body["token_ids"])
            ids = processor(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0]
            choice["logprobs"] = {"content": [{"logprob": -3.0, "top_logprobs": []}]}
            return {"choices": [choice], "prompt_token_ids": spoil([int(token) for token in ids])}

        url = f"http://127.0.0.1:{serve(answer).server_port}"
        return start(f"model.name={folders(family)}", "sampler=vllm", f"sampler.url={url}", "sampler.max_gap=99")

    with servers() as serve:
        yield begin


@pytest.mark.parametrize("family", [quick_if(family == "gemma3", family) for family in FAMILIES])
def test_placeholders_are_expanded_once(load, family):
    """Another trainer sent ids that were expanded already, and vLLM expanded them again."""
    runtime = load(family)
    (turn,) = runtime.sample([Request(TASK, runtime.encode(CHAT), Sampling(2))])
    assert turn.sampler_logprobs.tolist() == [-3]


def test_other_ids_than_the_trainers_are_never_trained_on(load, caplog):
    runtime = load("idefics3", do_image_splitting=False)
    request = Request(TASK, runtime.encode(CHAT), Sampling(2))
    later = replace(request, parent=request.reply([5], [0], "", Stop.END))
    with pytest.raises(RlplugError, match=r"makes 12 tokens of a prompt's images, .* --mm-processor-kwargs"):
        runtime.sample([later])

    runtime = load("idefics3", spoil=lambda ids: [*ids, 5])
    with pytest.raises(RlplugError, match="other tokens around"):
        runtime.sample([request])
    assert runtime.sample([later])[0].stop is Stop.FAILED  # What the policy has sampled may be the cause.
    stray = replace(later, prompt_ids=[runtime.tokenizer.images.token_id, *later.prompt_ids])
    assert runtime.sample([stray])[0].stop is Stop.FAILED
    assert caplog.text.count("groups/dropped") == 1


def test_an_adapter_in_the_tower_is_refused():
    with pytest.raises(RlplugError, match="skip the adapter in the vision tower"):
        configure("sampler=vllm", "model.train_vision=true", "model.lora.rank=2")
