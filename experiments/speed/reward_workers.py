"""Times a pool of reward workers, from their start to the last score, on completions that each take half a second."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import rlplug
from rlplug import Request, Stop, Task
from rlplug.training.runtime import LiveRuntime, RunState

FUNCTIONS = """
import time

def verl(solution_str):
    time.sleep(0.5)
    return float(solution_str)

def trl(completions):
    return [verl(text) for text in completions]
"""


def seconds(file: Path, style: str, workers: int, completions: int) -> tuple[float, float]:
    """For the workers' start, and in all."""
    options = f"function={file}:{style}", f"style={style}", f"workers={workers}"
    config = rlplug.configure("reward=python", *(f"reward.python.{option}" for option in options))
    runtime, reward = LiveRuntime(config, file.parent, None, [], RunState()), config.reward["python"]
    turns = [Request(Task(str(n // 8), "prompt"), [0]).reply([0], [0.0], str(n), Stop.END) for n in range(completions)]
    start = time.perf_counter()
    try:
        reward.setup(runtime)
        started = time.perf_counter()
        if list(reward.score_batch(turns, runtime)) != list(range(completions)):
            raise SystemExit("The scores are wrong.")
        return started - start, time.perf_counter() - start
    finally:
        reward.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--completions", type=int, default=64)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        (file := Path(folder) / "sleeps.py").write_text(FUNCTIONS)
        for style in ("trl", "verl"):
            starting, total = seconds(file, style, arguments.workers, arguments.completions)
            print(
                f"{style}: {arguments.completions} completions on {arguments.workers} workers in {total:.2f} s, "
                f"of which {starting:.2f} s to start them"
            )


if __name__ == "__main__":
    main()
