"""Rows with images, as other trainers lay them out."""

import base64
import io
import json
import threading
import tracemalloc
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import PIL.Image
import pyarrow
import pytest
from pyarrow import parquet
from row_helpers import assistant, parts, read_rows, save_rows, system, user

from rlplug import Image, RlplugError
from rlplug.builtin.tasks.file import File
from rlplug.builtin.tasks.rows import Rows
from rlplug.toolkit.questions import partition_by_question
from rlplug.training.run_history import hash_tasks


def file_of(seed, side=8):
    file = io.BytesIO()
    PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)).save(file, "BMP")
    return file.getvalue()


FILES = [file_of(seed) for seed in range(3)]
A, B, C = map(Image.of, FILES)
PART = {"type": "image"}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "pictures").mkdir()
    for name, data in zip("abc", FILES, strict=True):
        (tmp_path / f"pictures/{name}.bmp").write_bytes(data)
    return partial(read_rows, tmp_path)


def paths(names):
    return [f"pictures/{name}.bmp" for name in names]


def uri(data):
    return f"data:image/bmp;base64,{base64.b64encode(data).decode()}"


@pytest.mark.parametrize(
    ("row", "options", "prompt"),
    [
        ({"prompt": system("S") + user("Q"), "images": paths("ab")}, {}, system("S") + user(f"{A}{B}Q")),
        ({"prompt": user([PART, *parts("or"), PART]), "images": paths("ba")}, {}, user(f"{B}or{A}")),
        ({"prompt": user([PART | {"index": 1}, PART | {"index": 0}]), "images": paths("ab")}, {}, user(f"{B}{A}")),
        ({"prompt": user([PART | {"image": "pictures/c.bmp"}, PART]), "image": paths("a")[0]}, {}, user(f"{C}{A}")),
        ({"prompt": json.dumps(user([*parts("Q"), PART])), "image": uri(FILES[0])}, {}, user(f"Q{A}")),
        ({"prompt": user([{"type": "image_url", "image_url": {"url": paths("a")[0]}}])}, {}, user(f"{A}")),
        (
            {"prompt": user("<image>\nQ <image>"), "images": [{"image": x} for x in paths("aa")]},
            {},
            user(f"{A}\nQ {A}"),
        ),
        ({"prompt": "Q<image>", "images": ["a.bmp"]}, {"image_folder": "pictures"}, user(f"Q{A}")),
        ({"query": "Q", "Image": "pictures\\a.bmp", "image_url": "http://127.0.0.1/a.png"}, {}, user(f"{A}Q")),
        ({"question": "<image 2><image 1>", "image_1": paths("a")[0], "image_2": paths("b")[0]}, {}, user(f"{B}{A}")),
        ({"question": "Q", "meta": {"scan": paths("a")}}, {"image_key": "meta.scan"}, user(f"{A}Q")),
        ({"question": "Q", "images": paths("ab")}, {"template": "{} {images}"}, user(f"Q {A}{B}")),
        ({"question": "Q", "images": paths("a")}, {"template": "{} <image>"}, user(f"Q {A}")),
        ({"prompt": "Q<image>", "images": paths("a")}, {"chat": False}, f"Q{A}"),
        ({"prompt": "Is <image> HTML?"}, {}, "Is <image> HTML?"),
        ({"prompt": "Is <image> HTML?", "image": "ubuntu:24"}, {"ignore_columns": ["image"]}, "Is <image> HTML?"),
        ({"prompt": "Q", "images": []}, {}, "Q"),
    ],
)
def test_images_go_where_the_row_says(read, tmp_path, row, options, prompt):
    if "image_folder" in options:
        options = {"image_folder": tmp_path / options["image_folder"]}
    (task,) = read([row], **options)
    assert task.prompt == prompt


def test_a_table_may_spell_its_list_of_paths(read):
    text = "question,images,answer\nQ,\"['pictures/a.bmp', 'pictures/b.bmp']\",1\nR,pictures/c.bmp,2\nS,,3\n"
    assert [task.prompt for task in read(text, "rows.csv")] == [user(f"{A}{B}Q"), user(f"{C}R"), user("S")]


def test_conversations_and_pairs_take_their_images_in_order(read):
    opening = user("<image>Q") + assistant("1")
    (task,) = read(
        [{"messages": opening + user("<image>R") + assistant("2"), "images": paths("ab")}], row_type="completion"
    )
    assert (task.prompt, task.completions) == (user(f"{A}Q"), [assistant("1") + user(f"{B}R") + assistant("2")])
    (task,) = read([{"text": "A cat.", "image": paths("a")[0]}], row_type="completion")
    assert (task.prompt, task.completions) == (user(f"{A}"), ["A cat."])

    asked = user([PART, *parts("Q")])
    for row in [
        {"prompt": asked, "chosen": assistant("1"), "rejected": assistant("2")},
        {"chosen": asked + assistant("1"), "rejected": asked + assistant("2")},
        {"messages": opening, "rejected_response": "2"},
    ]:
        (task,) = read([row | {"images": paths("a")}], row_type="preference")
        assert (task.prompt, task.completions) == (user(f"{A}Q"), [assistant("1"), assistant("2")])


def test_each_container_gives_the_same_tasks(read, tmp_path):
    lists = [[FILES[0], FILES[1]], [], [FILES[2]]]
    rows = [{"problem": "Q" + "<image>" * len(files), "answer": "1"} for files in lists]

    def having(convert):
        return [row | {"images": list(map(convert, files))} for row, files in zip(rows, lists, strict=True)]

    expected = read(having(lambda data: paths("abc")[FILES.index(data)]))
    assert [task.prompt for task in expected] == [user(f"Q{A}{B}"), user("Q"), user(f"Q{C}")]
    assert expected[0].data["images"] == [A, B]

    stored = having(lambda data: {"bytes": data, "path": "/home/ann/gone.bmp"})
    dataset = datasets.Dataset.from_list(stored).cast_column("images", datasets.List(datasets.Image()))
    (tmp_path / "hub/data").mkdir(parents=True)
    dataset.to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    parquet.write_table(pyarrow.Table.from_pylist(having(bytes)), tmp_path / "bytes.parquet")
    save_rows(tmp_path, having(uri), "uris.jsonl")
    sources = [File(path=tmp_path / name) for name in ("hub/data", "saved", "bytes.parquet", "uris.jsonl")]
    sources += [Rows(rows=each) for each in (dataset, dataset.select([0, 2, 1]).select([0, 2, 1]), dataset.to_pandas())]
    for source in sources:
        source.eval_fraction = 0
        tasks = source.load().train
        assert tasks == expected and hash_tasks(tasks) == hash_tasks(expected)
    assert isinstance(dataset[0]["images"][0], PIL.Image.Image), "the user's data set still decodes"

    flipped = dataset.with_transform(
        lambda batch: batch | {"images": [[x.rotate(180) for x in xs] for xs in batch["images"]]}
    )
    (image,) = Rows(rows=flipped, eval_fraction=0).load().train[2].data["images"]
    assert image.open().tobytes() == C.open().rotate(180).tobytes()


@pytest.mark.parametrize(
    ("row", "options", "problem"),
    [
        ({"images": ["pictures/z.bmp"]}, {}, r"no file \S+z\.bmp.*task\.image_folder"),
        ({"images": ["pictures"]}, {}, "no file"),
        ({"images": ["rows.jsonl"]}, {}, "not an image"),
        ({"images": [uri(FILES[0][:100])]}, {}, "cut short"),
        ({"images": [uri(b"P4 9000 9000 ")]}, {}, "the limit is 80,000,000"),
        ({"images": ["s3://bucket/a.png"]}, {}, "Only local files and HTTP"),
        ({"images": [None, *paths("a")]}, {}, "empty"),
        ({"images": paths("ab")}, {}, "2 images and 1 placeholder"),
        ({"images": []}, {}, "0 images and 1 placeholder"),
        ({}, {}, "0 images and 1 placeholder"),
        ({"prompt": user([PART])}, {}, "the row has no image for it"),
        ({"prompt": user("<image 2>"), "images": paths("a")}, {}, "image 2, which it lacks"),
        ({"prompt": user("<image 2>"), "images": paths("ab")}, {}, "no placeholder for its image 1"),
        (
            {"prompt": user("Q"), "completion": "<image>", "images": paths("a")},
            {"row_type": "completion"},
            "in a reply",
        ),
    ],
)
def test_bad_input_is_refused_with_its_row(read, row, options, problem):
    good = {"prompt": user("<image>Q"), "completion": "1"}
    with pytest.raises(RlplugError, match=rf"rows\.jsonl, line 2\b.*{problem}"):
        read([good | {"images": paths("a")}, good | row], **options)


@pytest.mark.parametrize(
    ("name", "value"), [("rejected_images", paths("b")), ("videos", ["a.mp4"]), ("mask", {"bytes": FILES[1]})]
)
def test_further_media_is_refused_until_it_is_ignored(read, tmp_path, monkeypatch, name, value):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": "Q", "images": paths("a"), name: value}]
    with pytest.raises(RlplugError, match=f"'{name}' holds images"):
        Rows(rows=rows).load()
    (task,) = Rows(rows=rows, ignore_columns=[name]).load().train
    assert task.prompt == user(f"{A}Q") and task.data[name] == (B if name == "mask" else value)


def test_a_name_with_an_accent_is_found_in_either_spelling(read, tmp_path):
    (tmp_path / "caf\u00e9.bmp").write_bytes(FILES[0])
    assert read([{"question": "Q", "image": "cafe\u0301.bmp"}])[0].prompt == user(f"{A}Q")


def test_a_path_that_has_two_meanings_is_refused(read, tmp_path, monkeypatch):
    (tmp_path / "a.bmp").write_bytes(FILES[1])
    monkeypatch.chdir(tmp_path / "pictures")
    assert read([{"question": "Q", "image": "c.bmp"}])[0].prompt == user(f"{C}Q")
    with pytest.raises(RlplugError, match=r"may be .* or .*image_folder"):
        read([{"question": "Q", "image": "a.bmp"}])


def test_a_url_is_fetched_only_if_that_is_allowed(read, tmp_path):
    asked = []

    class Files(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/pictures"
            in_a_part = {"prompt": user([{"type": "image_url", "image_url": {"url": f"{url}/b.bmp"}}])}
            rows = [{"prompt": user("Q"), "images": [f"{url}/a.bmp?sig=private"]}, in_a_part]
            for row in rows:
                with pytest.raises(RlplugError, match=r"line 1.*task\.fetch_urls=true"):
                    read([row])
            assert not asked
            tasks = read(rows, fetch_urls=True)
            assert [task.prompt for task in tasks] == [user(f"{A}Q"), user(f"{B}")] and "private" not in repr(tasks)
            with pytest.raises(RlplugError, match=r"line 1.*/z\.bmp answered 404"):
                read([{"prompt": "Q", "image": f"{url}/z.bmp?sig=private"}], fetch_urls=True)
        finally:
            server.shutdown()


@pytest.mark.parametrize("options", [{}, {"template": "<image> {}"}])
def test_one_text_with_other_pictures_is_another_question(tmp_path, options):
    rows = [{"question": "What is it?", "image": uri(file_of(seed % 30)), "answer": "cat"} for seed in range(60)]
    split = File(path=save_rows(tmp_path, rows), eval_fraction=0.5, **options).load()
    trained, held_out = ({task.data["image"] for task in tasks} for tasks in (split.train, split.held_out))
    assert trained and held_out and not trained & held_out
    shared, _ = partition_by_question(split.train, read_rows(tmp_path, rows[:20]))
    assert {task.data["image"] for task in shared} == trained & {Image.of(file_of(seed)) for seed in range(20)}


def test_a_picture_before_or_after_one_text_is_one_question(tmp_path):
    rows = [{"question": text, "image": uri(file_of(0))} for text in ("<image>\nWhat is it?", "What is it? <image>")]
    before, after = read_rows(tmp_path, rows)
    assert partition_by_question([before], [after]) == ([before], [])


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_the_files_of_all_rows_are_never_in_memory_at_once(tmp_path, monkeypatch, name):
    monkeypatch.setattr("rlplug.toolkit.rows.CHUNK_BYTES", 50_000)
    files = [file_of(seed, side=64) for seed in range(1000)]
    if name == "rows.jsonl":
        save_rows(tmp_path, [{"question": "Q", "image": uri(data)} for data in files])
    else:
        parquet.write_table(
            pyarrow.table({"question": ["Q"] * 1000, "image": files}), tmp_path / name, row_group_size=50
        )
    tracemalloc.start()
    try:
        tasks = read_rows(tmp_path, None, name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [task.data["image"].read() for task in tasks] == files
    assert peak < sum(map(len, files)) / 2


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("bad", "problem"), [(b'{"prompt": "\x81"}', "not UTF-8"), (b'{\n"prompt"}', "not valid JSON")]
)
def test_a_file_that_is_read_in_parts_keeps_its_line_numbers(tmp_path, monkeypatch, end, bad, problem):
    monkeypatch.setattr("rlplug.toolkit.rows.CHUNK_BYTES", 16)
    good = "".join(f'{{"prompt": "é {number}"}}{end}' for number in range(20))
    for encoding in ("utf-8", "utf-16"):
        assert [task.prompt for task in read_rows(tmp_path, good.encode(encoding))] == [f"é {x}" for x in range(20)]
    with pytest.raises(RlplugError, match=f"line {21 + bad.count(10)}: .*{problem}"):
        read_rows(tmp_path, good.encode() + bad)
