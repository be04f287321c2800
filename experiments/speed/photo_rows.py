"""Times the start of a run on many photos, and measures its memory, from JSON Lines with paths and from Parquet.

A start lasts from the command to the end of its first training step. The model is a tiny random Qwen2.5-VL, so the time
is that of the rows. The photos were just written, so the system has them cached. It needs Linux, and for 20,000 rows,
10 GB of disk.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
import pyarrow
from pyarrow import parquet

ROOT = Path(__file__).parents[2]
SIZES = 500
ROW_GROUP = 100
"""As `datasets` writes images."""


def scenes() -> list[bytes]:
    """JPEG files with the sizes of COCO's: 640 pixels on the longer side, and about 150 kB."""
    rng = np.random.default_rng(0)
    colours = PIL.Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize((640, 640))
    pixels = np.asarray(colours) + rng.normal(0, 14, (640, 640, 1))
    scene = PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    files = []
    for number in range(SIZES):
        shorter = 360 + number // 2
        file = io.BytesIO()
        scene.crop((0, 0, 640, shorter) if number % 2 else (0, 0, shorter, 640)).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def photos(files: list[bytes], count: int) -> Iterator[bytes]:
    """Each has its number in a comment. That makes it another file, which is hashed and decoded by itself."""
    for number in range(count):
        file = files[number % SIZES]
        yield file[:2] + b"\xff\xfe\x00\x0a" + b"%08d" % number + file[2:]


def write_jsonl(folder: Path, files: list[bytes], count: int) -> Path:
    path = folder / "rows.jsonl"
    with path.open("w") as rows:
        for number, photo in enumerate(photos(files, count)):
            (folder / f"{number}.jpg").write_bytes(photo)
            rows.write(json.dumps({"problem": "<image>1+1", "images": [f"{number}.jpg"], "answer": "2"}) + "\n")
    return path


def write_parquet(folder: Path, files: list[bytes], count: int) -> Path:
    path = folder / "rows.parquet"
    remaining = photos(files, count)

    def group() -> pyarrow.Table:
        images = [[{"bytes": next(remaining), "path": "photo.jpg"}] for _ in range(ROW_GROUP)]
        return pyarrow.table({"problem": ["<image>1+1"] * ROW_GROUP, "images": images, "answer": ["2"] * ROW_GROUP})

    first = group()
    with parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for _ in range(count // ROW_GROUP - 1):
            writer.write_table(group())
    return path


def start(model: Path, rows: Path) -> tuple[float, float, float]:
    """The seconds of a run of one step, its CPU seconds, and its peak resident memory in MB."""
    options = [f"model.name={model}", "backend=torch", "backend.device=cpu", "task=file", f"task.path={rows}"]
    options += ["trainer.steps=1", "trainer.prompts_per_step=2", "trainer.eval_every=0", "trainer.checkpoint_every=0"]
    options += ["generator.group_size=2", "generator.max_new_tokens=4", "reward=length", f"run_dir={rows.parent}/run"]
    log = rows.with_name("log")
    began = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "rlplug", "train", *options], stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log.read_text()[-2000:])
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 20_000], help=f"multiples of {ROW_GROUP}")
    counts = parser.parse_args().rows
    files = scenes()
    print(f"A photo has {np.mean(list(map(len, files))) / 1e3:.0f} kB on average.")
    with TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        model.mkdir()
        # A child's peak memory starts at its parent's, so this process must not import torch.
        code = f"import pathlib, vision_families; vision_families.build('qwen2_5_vl', pathlib.Path({str(model)!r}))"
        subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", check=True, capture_output=True)
        for name, write in (("JSON Lines", write_jsonl), ("Parquet", write_parquet)):
            for count in counts:
                with TemporaryDirectory() as folder:
                    seconds, cpu_seconds, megabytes = start(model, write(Path(folder), files, count))
                print(f"{name:10} {count:7,} rows  {seconds:5.1f} s  {cpu_seconds:5.1f} CPU-s  {megabytes:5.0f} MB")


if __name__ == "__main__":
    main()
