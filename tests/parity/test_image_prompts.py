"""Prompts with images have the ids and the pixels of the model's own processor."""

import numpy as np
import pytest
import vision_families
from vision_families import picture

from rlplug.backends.hf.tokenizer import ChatTokenizer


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
    stand_in, more = tokenizer.images.stand_in(wide)
    assert (stand_in, more) == (wide, 0)
    with torch.no_grad():
        transformers.AutoModelForImageTextToText.from_pretrained(folders(family))(**expected)
