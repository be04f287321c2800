"""Times `rlplug view` in a browser, on a run of 200,000 rollouts. It needs Linux, for the memory."""

import json
import re
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rlplug import Group, Request, Stop, Task
from rlplug.runs.folder import RunFolder

ROOT = Path(__file__).parents[2]
STEPS, GROUPS, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 400, 50, 10, 90, 64


def write_run(path: Path) -> None:
    """Random words, in the sizes of the benchmark's `short`. Each step repeats the first one's lines."""
    shutil.copytree(ROOT / "tests/stored/format-1/torch-ppo", path, ignore=shutil.ignore_patterns("rollouts", "eval"))
    rng, folder, groups = np.random.default_rng(0), RunFolder(path), []
    words = ["".join(rng.choice(list("abcdefghijklmnop"), 3)) for _ in range(5000)]
    for number in range(GROUPS):
        task = Task(f"row-{number}", " ".join(rng.choice(words, PROMPT_TOKENS)))
        request = Request(task, rng.integers(0, 50_000, PROMPT_TOKENS).tolist())
        groups.append(group := Group(task, []))
        for _ in range(GROUP_SIZE):
            ids, text = rng.integers(0, 50_000, NEW_TOKENS).tolist(), " ".join(rng.choice(words, NEW_TOKENS))
            group.turns.append(turn := request.reply(ids, -rng.exponential(size=NEW_TOKENS), text, Stop.END))
            turn.rewards = {"exact": float(rng.integers(2)), "format": float(rng.integers(2))}
            turn.reward, turn.advantages = sum(turn.rewards.values()), np.full(NEW_TOKENS, rng.normal())
    folder.write_rollouts(1, groups)
    first = (path / "rollouts/step-000001.jsonl").read_text()
    for step in range(2, STEPS + 1):
        lines = first.replace('{"step": 1,', f'{{"step": {step},')
        lines = lines.replace('"text": "', '"text": "the needle ', 1) if step == STEPS - 1 else lines
        (path / f"rollouts/step-{step:06d}.jsonl").write_text(lines)
    names = "reward/mean", "length/mean", "grad_norm", "loss"
    rows = ({"step": step, **dict(zip(names, 1 + rng.random(4) / 10, strict=True))} for step in range(1, STEPS + 1))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    sys.path.append(str(ROOT / "tests"))
    from viewing import chromium, viewer

    with TemporaryDirectory() as scratch, chromium() as browser:
        write_run(run := Path(scratch, "run"))
        megabytes = sum(file.stat().st_size for file in run.glob("rollouts/*")) / 1e6
        print(f"{STEPS * GROUPS * GROUP_SIZE:,} rollouts in {megabytes:.0f} MB")
        views = {
            "the first page, with its plots": ("/", "#plots > div:nth-child(4) .lines"),
            "the first search, with no index yet": ("/search?text=needle", "mark"),
            "a later search": ("/search?text=ab&min_reward=2&order=longest", "mark"),
            "a group": (f"/group?step={STEPS}&group={GROUPS - 1}", ".turn"),
            "the leads": ("/leads", ".leads"),
        }
        for chosen in (list(views)[:1], list(views)[1:]):  # The first page would have begun the index.
            page = browser.new_page()
            with viewer(run) as (address, process):
                for name in chosen:
                    start = time.perf_counter()
                    page.goto(address + views[name][0])
                    page.wait_for_selector(views[name][1], state="attached")
                    print(f"{time.perf_counter() - start:5.2f} s  {name}")
                peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
            page.close()
        print(f"The server's peak memory is {int(peak) / 1e3:.0f} MB.")


if __name__ == "__main__":
    main()
