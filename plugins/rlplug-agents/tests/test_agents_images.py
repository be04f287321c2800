"""Pictures in an agent's requests, through the real clients, and in what a judge is shown."""

import json

import anthropic
import openai
import pytest
import tiny
import vision_families
from helpers import make_turn, turns_of
from json_server import servers
from rewarded import reward_runtime
from test_agents_apis import ALONE, options  # noqa: F401
from test_agents_judge import says, settings
from vision_families import picture

import rlplug
from rlplug import RlplugError, Task
from rlplug.interfaces.images import images_in_ids
from rlplug.toolkit import data_uri, read_image


class Brief(rlplug.Sampler):
    def sample(self, requests, runtime):
        return [request.reply([*tiny.encode("b"), tiny.EOT], [-1.0] * 2, "b", rlplug.Stop.END) for request in requests]


def by_chat(base_url, uri):
    client = openai.OpenAI(base_url=base_url, api_key="none")
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": uri}}]}]
    messages.append(client.chat.completions.create(model="policy", messages=messages).choices[0].message)
    client.chat.completions.create(model="policy", messages=[*messages, {"role": "user", "content": "c"}])


def by_responses(base_url, uri):
    client = openai.OpenAI(base_url=base_url, api_key="none")
    first = client.responses.create(model="policy", input="a")
    message = {"role": "user", "content": [{"type": "input_image", "image_url": uri, "detail": "auto"}]}
    client.responses.create(model="policy", input=[message], previous_response_id=first.id)


def by_messages(base_url, uri):
    client = anthropic.Anthropic(base_url=base_url.removesuffix("/v1"), api_key="none")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": uri.partition(",")[2]}}
    messages = [{"role": "user", "content": "a"}]
    reply = client.messages.create(model="policy", max_tokens=4, messages=messages)
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [image]}]
    client.messages.create(model="policy", max_tokens=4, messages=messages)


def test_each_api_takes_a_picture_and_none_follows_a_path(start, options, tmp_path):  # noqa: F811
    folder = vision_families.build("qwen3_vl", tmp_path / "model")
    runtime = start(*options, *ALONE, f"model.name={folder}", sampler=Brief())

    def play(agent, uri):
        return turns_of(runtime.rollout([Task("t", "a", data={"agent": lambda url: agent(url, uri) or 1})]))

    for agent in (by_chat, by_responses, by_messages):
        first, second = play(agent, data_uri(picture(0)))
        assert second.parent is first
        (seen,) = images_in_ids(second.prompt_ids)
        assert seen.open().tobytes() == picture(0).open().tobytes()

    (tmp_path / "private.png").write_bytes(picture(1).read())
    with pytest.raises(RlplugError, match="only in a data set's row"):
        play(by_chat, str(tmp_path / "private.png"))


@pytest.mark.parametrize("show_images", [True, False])
def test_a_judge_on_a_server_sees_the_picture_where_it_stands(show_images):
    turn = make_turn(text="b", task=Task("t", [{"role": "user", "content": f"a{picture(0)}c"}]))
    with servers(lambda body: says('{"score": 10}')) as serve:
        server = serve()
        with reward_runtime(reward=settings(server, show_images=show_images)) as runtime:
            assert runtime.config.reward["judge"].score_batch([turn], runtime) == [1.0]
    content = server.bodies[0]["messages"][1]["content"]
    if show_images:
        before, image, after = content
        assert read_image(image).open().tobytes() == picture(0).open().tobytes()
        content = f"{before['text']}[image]{after['text']}"
    assert json.loads(content)["prompt"][0]["content"] == "a[image]c"
