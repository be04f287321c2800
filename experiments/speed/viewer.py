"""Times `rlplug view` in a browser: on a run of 200,000 rollouts, and on a group of 16 completions of 8,000 tokens.

With `--against CHECKOUT`, it times that version too, by turns. It needs Linux, for the memory.
"""

import argparse
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from tokenizers import Tokenizer, models

from rlplug import Group, Request, Stop, Task

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests"))

from viewing import chromium, viewer  # noqa: E402
from written_runs import long_group, save_tokenizer, write_run  # noqa: E402

STEPS, GROUPS, GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS, VOCABULARY = 400, 50, 10, 90, 64, 50_000
VISITS = [
    ("large", {"the first page, with its plots": ("/", "#plots > div:nth-child(4) .lines")}),
    (
        "large",  # In a new server, since the first page has begun the index.
        {
            "the first search, with no index yet": ("/search?text=needle", "mark"),
            "a later search": ("/search?text=ab&min_reward=2&order=longest", "mark"),
            "a group": (f"/group?step={STEPS}&group={GROUPS - 1}", ".turn"),
            "the leads": ("/leads", ".leads"),
        },
    ),
    ("long", {"16 x 8,000 tokens, as the first page": ("/group", ".turn")}),
]
"""For each server: its run, and each page's address with what shows that it is ready."""
MEMORY = "the server's peak memory, in MB"
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def write_large_run(path: Path) -> None:
    """Random words, in the sizes of the benchmark's `short`. Each step repeats the first one's lines."""
    rng = np.random.default_rng(0)
    tokenizer = Tokenizer(models.WordLevel({f"{token:x}": token for token in range(VOCABULARY)}))
    tokenizer.add_special_tokens(["<eos>", "<think>", "</think>"])
    groups = []
    for number in range(GROUPS):
        prompt_ids = rng.integers(0, VOCABULARY, PROMPT_TOKENS).tolist()
        request = Request(Task(f"row-{number}", tokenizer.decode(prompt_ids)), prompt_ids)
        groups.append(Group(request.task, []))
        for _ in range(GROUP_SIZE):
            ids = [*rng.integers(0, VOCABULARY, NEW_TOKENS - 1).tolist(), tokenizer.token_to_id("<eos>")]
            turn = request.reply(ids, -rng.exponential(size=NEW_TOKENS), tokenizer.decode(ids), Stop.END)
            turn.rewards = {"exact": float(rng.integers(2)), "format": float(rng.integers(2))}
            turn.reward = sum(turn.rewards.values())
            turn.advantages = np.full(NEW_TOKENS, rng.normal())
            groups[-1].turns.append(turn)
    names = "reward/mean", "length/mean", "grad_norm", "loss"
    rows = [{"step": step, **dict(zip(names, 1 + rng.random(4) / 10, strict=True))} for step in range(1, STEPS + 1)]
    write_run(path, {"model.name": str(save_tokenizer(path / "model", tokenizer))}, {1: groups}, rows)
    first = (path / "rollouts/step-000001.jsonl").read_text()
    for step in range(2, STEPS + 1):
        lines = first.replace('{"step": 1,', f'{{"step": {step},')
        lines = lines.replace('"text": "', '"text": "the needle ', 1) if step == STEPS - 1 else lines
        (path / f"rollouts/step-{step:06d}.jsonl").write_text(lines)


def measure(browser, runs: Path, checkout: Path) -> dict[str, float]:
    figures = {}
    for run, pages in VISITS:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(300_000)
        with viewer(runs / run, checkout=checkout) as (address, process):
            page.goto(f"{address}/static/viewer.css")  # The browser starts its process for this host.
            for name, (path, ready) in pages.items():
                start = time.perf_counter()
                page.goto(address + path)
                page.wait_for_selector(ready, state="attached")
                page.evaluate(PAINTED)
                figures[name] = time.perf_counter() - start
            if "the leads" in pages:
                peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
        page.close()
    return figures | {MEMORY: int(peak) / 1e3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="the root of another version's source")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    options = parser.parse_args()
    checkouts = [ROOT, options.against] if options.against else [ROOT]

    figures = defaultdict(lambda: defaultdict(list))
    with TemporaryDirectory() as scratch, chromium("--disable-gpu", "--disable-software-rasterizer") as browser:
        runs = Path(scratch)
        write_large_run(runs / "large")
        write_run(runs / "long", {"model.name": str(save_tokenizer(runs / "model"))}, {1: [long_group()]})
        megabytes = sum(file.stat().st_size for file in runs.glob("large/rollouts/*")) / 1e6
        print(f"{STEPS * GROUPS * GROUP_SIZE:,} rollouts in {megabytes:.0f} MB. Times are in seconds.")
        for number in range(options.rounds):
            for checkout in checkouts[:: -1 if number % 2 else 1]:
                for name, figure in measure(browser, runs, checkout).items():
                    figures[name][checkout].append(figure)

    print("   this" + "  other  ratio" * bool(options.against))
    for name, by_checkout in figures.items():
        row = [median(by_checkout[checkout]) for checkout in checkouts]
        if options.against:
            row.append(row[0] / row[1])
        print("".join(f"{figure:7.2f}" for figure in row), name, sep="  ")


if __name__ == "__main__":
    main()
