import base64
import io

import PIL.Image
import pytest

from rlplug import Image, RlplugError
from rlplug.toolkit import read_image, read_messages

PICTURE = PIL.Image.new("RGB", (5, 3), "red")
FILE = Image.of(PICTURE).read()
ENCODED = base64.b64encode(FILE).decode()
URI = f"data:image/png;base64,{ENCODED}"
TAG = str(Image.of(FILE))


@pytest.mark.parametrize(
    "part",
    [
        PICTURE,
        Image.of(FILE),
        {"type": "image", "image": PICTURE, "text": None},
        {"type": "image", "image": {"bytes": FILE, "path": "gone.png"}},
        {"type": "image", "url": URI},
        {"type": "image_url", "image_url": {"url": URI, "detail": "auto"}},
        {"type": "input_image", "image_url": URI},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ENCODED}},
        {"type": "image", "data": ENCODED.rstrip("="), "mimeType": "image/png"},
        {"type": "image", "image": ENCODED},
    ],
)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_image_part_becomes_its_tag_in_place(part, role):
    content = [{"type": "text", "text": "Is "}, part, {"type": "text", "text": " red?"}]
    assert read_messages([{"role": role, "content": content}]) == [{"role": role, "content": f"Is {TAG} red?"}]


def test_a_tool_may_return_an_image_alone_or_in_an_object():
    messages = [{"role": "tool", "content": PICTURE}, {"role": "tool", "content": {"plot": PICTURE}}]
    assert [message["content"] for message in read_messages(messages)] == [TAG, f'{{"plot": "{TAG}"}}']


def test_a_message_cannot_name_a_file(tmp_path):
    path = tmp_path / "private.png"
    path.write_bytes(FILE)
    for named in (path, str(path), path.as_uri()):
        with pytest.raises(RlplugError, match=r"message 1 .* only in a data set's row"):
            read_messages([{"role": "tool", "content": [{"type": "image_url", "image_url": {"url": named}}]}])


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ({"type": "image"}, "empty"),
        ({"image": PICTURE, "max_pixels": 4}, "model.processor_kwargs"),
        ("data:image/png;base64,AAAAA", "base64"),
        (io.BytesIO(FILE), "not an image"),
        (b"<html>", "not an image"),
    ],
)
def test_what_is_no_image_is_refused(value, problem):
    with pytest.raises(RlplugError, match=problem):
        read_image(value)
