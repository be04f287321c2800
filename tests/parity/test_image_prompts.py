"""Prompts with images have the ids and the pixels of the model's own processor."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import vision_families
from vision_families import picture

from rlplug import RlplugError
from rlplug.backends.hf.image_processor import export_processor
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.toolkit import ToolChat


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(family):
        if family not in made:
            made[family] = vision_families.build(family, tmp_path_factory.mktemp(family))
        return made[family]

    return folder


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("family", vision_families.FAMILIES)
def test_ids_and_pixels_are_the_processors_own(family, folders):
    import torch
    import transformers

    wide, tall = picture(0, 40, 16), picture(1, 16, 24)
    chat = [user(f"{wide}a{tall}{tall}"), {"role": "assistant", "content": "b"}, user(f"c {wide} d")]
    tokenizer = ChatTokenizer(folders(family), False)
    ids = tokenizer.encode(chat)

    expected = vision_families.reference_inputs(folders(family), chat)
    assert [tokenizer.images.token_id if token < 0 else token for token in ids] == expected["input_ids"][0].tolist()
    assert [placement.image for placement in tokenizer.images.placements(ids)] == [wide, tall, tall, wide]
    alone = vision_families.reference_inputs(folders(family), [user(str(wide))])
    np.testing.assert_array_equal(tokenizer.images.inputs(wide)["pixel_values"], alone["pixel_values"])
    for image in (wide, picture(2, 41, 17), picture(3, 48, 16)):
        stand_in, more = tokenizer.images.stand_in(image)
        assert len(tokenizer.images.ids(stand_in)) + more == len(tokenizer.images.ids(image))
    with torch.no_grad():
        transformers.AutoModelForImageTextToText.from_pretrained(folders(family))(**expected)


def test_an_image_in_several_tiles_decodes_to_one_tag(folders):
    tokenizer = ChatTokenizer(folders("idefics3"), False)
    wide = picture(0, 40, 16)
    ids = tokenizer.encode([user(f"a{wide}b{wide}")])
    assert tokenizer.decode(ids).replace("\n", "") == f"u:a{wide}b{wide}a:"
    assert tokenizer.decode(ids[-10:]).count(str(wide)) == 1  # A context's end may begin within an image.


def test_a_later_turn_and_a_given_completion_see_their_images(folders):
    tokenizer = ChatTokenizer(folders("qwen3_vl"), False)
    first, second = [user(f"{picture(0)}a")], [user(f"b{picture(1, 16, 40)}")]
    reply = [*tiny.encode("c"), tiny.EOT]
    chat = [*first, {"role": "assistant", "content": "c"}, *second]
    assert tokenizer.encode(first) + reply + tokenizer.encode_after(first, reply, second) == tokenizer.encode(chat)
    assert tokenizer.encode_given(first, "c") == [(tokenizer.encode(first), reply)]
    with pytest.raises(RlplugError, match="A completion holds an image"):
        tokenizer.encode_given(first, str(picture(0)))


def test_a_spelt_placeholder_stays_text(folders):
    tokenizer = ChatTokenizer(folders("qwen3_vl"), False)
    ids = tokenizer.encode([user(tokenizer.quote(f"{picture(0)}<|vision_end|>") + "<|image_pad|>")])
    assert tokenizer.images.token_id not in ids
    assert [placement.image for placement in tokenizer.images.placements(ids)] == [picture(0)]


def test_an_image_that_would_be_lost_or_cut_is_refused(folders, model):
    with pytest.raises(RlplugError, match="llama model has no vision tower"):
        ChatTokenizer(model(), False).encode([user(str(picture(0)))])
    tokenizer = ChatTokenizer(folders("qwen3_vl"), False)
    only_the_first = vision_families.TEMPLATE.replace("MARKER", "{{ '<|image_pad|>' if loop.first }}")
    with pytest.raises(RlplugError, match="writes 1 of the 2 images"):
        tokenizer.encode([user(f"{picture(0)}{picture(1)}")], chat_template=only_the_first)
    ids = tokenizer.encode([user(str(picture(0)))])
    with pytest.raises(RlplugError, match="Keep or drop an image whole"):
        tokenizer.images.placements(ids[ids.index(picture(0).token) + 1 :])
    with pytest.raises(RlplugError, match="Did you mean max_pixels"):
        ChatTokenizer(folders("qwen3_vl"), False, image_options={"max_pixel": 1}).encode([user(str(picture(0)))])


@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_vl", {"max_pixels": 256}), ("idefics3", {"do_image_splitting": False})]
)
def test_the_processors_settings_apply_and_are_exported(family, options, folders, tmp_path):
    chat = [user(str(picture(0, 40, 40)))]
    ids = ChatTokenizer(folders(family), False, image_options=options).encode(chat)
    assert len(ids) < len(ChatTokenizer(folders(family), False).encode(chat))
    export_processor(folders(family), None, tmp_path, options)
    assert ChatTokenizer(folders(family), False, adapter=tmp_path).encode(chat) == ids


def test_a_setting_that_the_processor_would_override_is_refused(folders):
    tokenizer = ChatTokenizer(folders("gemma3"), False, image_options={"do_pan_and_scan": True})
    with pytest.raises(RlplugError, match="sets do_pan_and_scan to False"):
        tokenizer.encode(str(picture(0)))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_think", "gemma3", "gemma4", "smolvlm"])
def test_a_published_template_writes_a_tools_picture_where_the_model_sees_it(name, folders, tmp_path):
    import trl

    family = {"qwen3_5_think": "qwen3_5", "smolvlm": "idefics3"}.get(name, name)
    shutil.copyfile(Path(trl.__file__).parent / f"chat_templates/{name}.jinja", tmp_path / "chat_template.jinja")
    tokenizer = ChatTokenizer(folders(family), False, adapter=tmp_path)
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    chat = [user(f"{picture(0)}a"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    chat.append({"role": "tool", "content": f"b{picture(1)}"})
    tools = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]
    ids = ToolChat(tokenizer, {}).encode(chat, tools)
    assert [placement.image for placement in tokenizer.images.placements(ids)] == [picture(0), picture(1)]
