"""A run on rows with images: what it refuses, gives to rewards, stores and shows."""

import base64
import io
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
from helpers import wandb_runs
from json_server import servers
from vision_families import build, picture

import rlplug
from rlplug import Group, Image, Request, RlplugError, Task
from rlplug.api.dry_run import dry_run
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.interfaces import images
from rlplug.runs.component_state import read_state, write_state
from rlplug.runs.folder import RunFolder
from rlplug.toolkit import Call, WorkerPool, read_rollouts, with_pil_images
from rlplug.training import prompt_lengths
from rlplug.training.task_images import require_vision

REWARD = """
import PIL.Image

def score(prompts, completions, images, **kwargs):
    scores = []
    for prompt, completion, pictures in zip(prompts, completions, images):
        content = prompt[0]["content"]
        in_prompt = [part["image"] for part in content if part["type"] == "image"] if pictures else []
        assert all(isinstance(picture, PIL.Image.Image) for picture in pictures) and in_prompt == pictures
        scores.append(sum(picture.getpixel((0, 0))[0] for picture in pictures) + len(completion[0]["content"]) / 100)
    return scores
"""


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    build("qwen2_5_vl", folder)
    return folder


@pytest.fixture
def forget(monkeypatch):
    """Makes this process know no image, as a new one would."""

    def clear():
        for name in ("_known", "_sources", "_folders"):
            monkeypatch.setattr(images, name, {})

    clear()
    return clear


@pytest.fixture
def toy(toy, vision_model, tmp_path, forget):
    """Twelve rows with none, one or two pictures, and two more to evaluate on."""
    data = tmp_path / "data"
    (data / "private").mkdir(parents=True)
    rows = []
    for number in range(14):
        names = [f"private/{number}-{place}.png" for place in range(number % 3)]
        for place, name in enumerate(names):
            pixels = np.random.default_rng([number, place]).integers(0, 256, (16, 24, 3), np.uint8)
            PIL.Image.fromarray(pixels).save(data / name)
        rows.append(json.dumps({"question": "<image>" * len(names) + str(number), "images": names}) + "\n")
    (data / "rows.jsonl").write_text("".join(rows[:10] + rows[12:]))
    (data / "eval.jsonl").write_text("".join(rows[10:12]))
    (tmp_path / "reward.py").write_text(REWARD)
    own = [f"model.name={vision_model}", f"task.path={data}/rows.jsonl", f"task.eval_path={data}/eval.jsonl"]
    return [*toy, *own, "task.shuffle=false", "trainer.prompts_per_step=3", "generator.group_size=2"]


@pytest.fixture
def scored(tmp_path):
    return "reward=python", f"reward.python.function={tmp_path}/reward.py:score"


def stored(run_dir):
    return {file.read_bytes() for file in (run_dir / "images").iterdir()}


def originals(tmp_path, *numbers):
    return {file.read_bytes() for number in numbers for file in tmp_path.glob(f"data/private/{number}-*")}


def test_a_run_stores_the_images_that_it_used_and_needs_no_others(train, scored, tmp_path, forget, capsys):
    options = *scored, "trainer.eval_every=2", "trainer.checkpoint_every=1"
    run = train(*options).run_dir
    assert "[image 24x16, 6 tokens] 10  ->" in "".join(capsys.readouterr())
    assert stored(run) == originals(tmp_path, *range(6), 10, 11) and len(list(run.glob("images/*"))) == 9
    assert not any(b"private" in file.read_bytes() for file in run.rglob("*.json*"))

    line = json.loads((run / "rollouts/step-000001.jsonl").read_text().splitlines()[-1])
    assert [item for item in line["prompt_ids"] if isinstance(item, list)] == [
        [f"<image:{x}>", 6] for x in line["images"]
    ]
    turns = rlplug.load(run).turns([1], tokens=True)
    for _, turn in turns[turns["task_id"] != "row-1"].iterrows():
        shown = [Image.of(file) for file in turn["images"]]
        assert [token for token in turn["prompt_ids"] if token < 0] == [x.token for x in shown for _ in range(6)]
        assert int(turn["reward"]) == sum(image.open().getpixel((0, 0))[0] for image in shown)

    forget()
    fork = train(*options, f"fork={run}/checkpoints/step-000002", "trainer.steps=3").run_dir
    assert stored(fork) == originals(tmp_path, *range(9), 10, 11)
    evaluated = rlplug.evaluate(run, out=tmp_path / "evaluated")
    assert stored(tmp_path / "evaluated") == originals(tmp_path, 10, 11)

    forget()
    shutil.rmtree(tmp_path / "data/private")
    shutil.rmtree(fork)
    regraded = rlplug.evaluate(tmp_path / "evaluated", regrade=True, out=tmp_path / "regraded")
    assert regraded["eval/reward"] == evaluated["eval/reward"] and stored(tmp_path / "regraded")
    forget()
    (group, *_) = read_rollouts(run, 2)[::-1]
    assert [image.token for image in group.task.data["images"]] == [
        *dict.fromkeys(x for x in group.turns[0].prompt_ids if x < 0)
    ]


@pytest.mark.slow
def test_a_run_resumes_after_its_pictures_moved_and_is_replayed_without_them(train, scored, tmp_path, forget, toy_file):
    whole = train(*scored)
    run = train(*scored, "trainer.steps=1").run_dir
    forget()
    (tmp_path / "moved").mkdir()
    (tmp_path / "data/private").rename(tmp_path / "moved/private")
    options = *scored, "resume=true", f"task.image_folder={tmp_path}/moved"
    assert train(*options, run_dir=run).series("grad_norm") == whole.series("grad_norm")

    forget()
    PIL.Image.new("RGB", (24, 16)).save(tmp_path / "moved/private/7-0.png")
    with pytest.raises(RlplugError, match="the tasks"):
        train(*options, "trainer.steps=3", run_dir=run)

    forget()
    shutil.rmtree(tmp_path / "moved")
    other_rows = f"task.path={toy_file}", "task.eval_path=null"
    replayed = train(*scored, *other_rows, "generator=replay", f"generator.path={run}")
    assert replayed.series("grad_norm") == pytest.approx(whole.series("grad_norm"), rel=1e-3)
    assert stored(replayed.run_dir) == stored(run)


def test_a_checkpoint_keeps_the_images_of_turns_that_no_rollout_has(tmp_path, forget):
    shown, in_a_column = picture(0), picture(1)
    task = Task("a", "1", data={"mask": [in_a_column]})
    turn = Request(task, [1, *[shown.token] * 500, 2, shown.token]).given([3], "<image:0123456789abcde>")
    write_state(tmp_path, {"buffer": Group(task, [turn])}, tmp_path)
    assert (tmp_path / "state.json").stat().st_size < 2000
    forget()
    RunFolder(tmp_path)
    restored = read_state(tmp_path)["buffer"]
    assert (restored.turns[0].prompt_ids, restored.task) == (turn.prompt_ids, task)
    assert Image.with_token(shown.token).open().size == (24, 16)


def test_a_model_without_a_tower_is_refused_before_its_weights_load(train, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "text")
    for file in folder.glob("*.safetensors"):
        file.write_bytes(b"")
    with pytest.raises(RlplugError, match=r"row-2 of the training set: .*no vision tower"):
        train(f"model.name={folder}")


def test_a_plugins_tokenizer_cannot_read_an_image_as_text():
    @dataclass
    class Bytes(rlplug.Tokenizer):
        def encode(self, prompt):
            return list(prompt.encode())

        def decode(self, ids, special=False):
            return bytes(ids).decode()

    with pytest.raises(RlplugError, match=r"Task b of x: .*Bytes reads only text"):
        require_vision([Task("a", "1"), Task("b", f"{picture(0)}")], "x", Bytes())


@pytest.mark.parametrize("family", ["qwen2_5_vl", pytest.param("idefics3", marks=pytest.mark.slow)])
def test_a_long_prompt_is_dropped_whole_and_never_cut_through_an_image(family, vision_model, tmp_path, monkeypatch):
    if family != "qwen2_5_vl":
        build(family, tmp_path)
    tokenizer = ChatTokenizer(vision_model if family == "qwen2_5_vl" else tmp_path, trust_remote_code=False)
    monkeypatch.setattr(prompt_lengths, "ALWAYS_MEASURED", 1)
    rng = np.random.default_rng(0)
    tasks = []
    for number in range(40):
        tags = "1".join(str(picture(number, *rng.integers(8, 90, 2))) for _ in range(1 + number % 3))
        tasks.append(Task(str(number), [{"role": "user", "content": tags + "2" * number}]))

    def length(task):
        return len(tokenizer.encode(task.prompt))

    for limit in sorted(map(length, tasks))[::8]:
        kept = prompt_lengths.fitting(tasks, limit, length, True, tokenizer)
        assert kept == [task for task in tasks if length(task) <= limit]


def test_a_dry_run_shows_each_images_size_and_tokens(toy, scored, capsys):
    dry_run(rlplug.configure(*toy, *scored, "task.max_prompt_tokens=20"))
    shown = "".join(capsys.readouterr())
    assert ">: 24x16 pixels, 6 tokens" in shown and "the images from 'images'" in shown
    assert "row-3" not in shown.partition("The prompt of")[2], "its two images do not fit"


def test_a_function_gets_upright_pil_images_that_are_decoded_when_it_reads_them(monkeypatch):
    exif = PIL.Image.Exif()
    files = []
    for orientation in (1, 6):
        exif[0x0112] = orientation
        file = io.BytesIO()
        picture(0).open().convert("L").save(file, "JPEG", exif=exif)
        files.append(file.getvalue())
    expected = [np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))).tolist() for data in files]
    call = Call((with_pil_images(list(map(Image.of, files))),))
    (outcome,) = WorkerPool(lambda pictures: [np.asarray(each) for each in pictures]).run([call])
    assert outcome.value == expected

    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda self: 1 / 0)
    (outcome,) = WorkerPool(lambda pictures: [(each.mode, *each.size) for each in pictures]).run([call])
    assert outcome.value == [["L", 24, 16], ["L", 16, 24]]


def test_a_remote_reward_gets_data_uris(train, tmp_path):
    with servers(lambda body: {"rewards": list(range(len(body["query"])))}) as serve:
        server = serve()
        train("reward=remote", f"reward.remote.url=['{server.url}']", "trainer.steps=1")
    uris = [uri for meta in server.bodies[0]["metas"] for uri in meta["images"]]
    assert {base64.b64decode(uri.removeprefix("data:image/png;base64,")) for uri in uris} == originals(tmp_path, 1, 2)


@pytest.mark.slow
def test_wandb_shows_the_images(train, scored, tmp_path):
    folder = train(*scored, "tracker=wandb", "tracker.mode=offline", "trainer.steps=1").run_dir
    (run,) = wandb_runs(folder)
    table = (run["file"].parent / "files" / run["history"][-1]["item"]["completions.path"]).read_text()
    assert "private" not in table
    entries = run["artifact"]["manifest"]["contents"]
    files = {entry["path"]: entry["local_path"] for entry in entries}
    logged = json.loads(Path(files["completions.table.json"]).read_text())
    cells = [row[logged["columns"].index("images")] for row in logged["data"]]
    assert list(map(len, cells)) == [0, 1, 2]
    shown = {PIL.Image.open(files[image["path"]]).tobytes() for cell in cells for image in cell}
    assert shown == {Image.of(data).open().tobytes() for data in originals(tmp_path, 1, 2)}
