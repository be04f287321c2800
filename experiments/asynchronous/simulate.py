"""A simulation of synchronous training, `trainer.overlap` and `trainer.max_lag=4`, with long-tailed completions.

    python experiments/asynchronous/simulate.py

The loop, the vLLM sampler and its HTTP requests are real, and the devices are not. The server is the tests' stand-in,
which takes a fixed time for a token of all its slots. The trainer sleeps so long for each token that it has the
throughput of a full server. Loading weights and computing a context again take no time. The three runs mostly sleep, so
they run side by side.
"""

import argparse
import logging
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import rlplug

sys.path.append(str(Path(__file__).parents[2] / "plugins/rlplug-vllm/tests"))
import stand_in

PROMPTS = 16
GROUP_SIZE = 8
SLOTS = PROMPTS * GROUP_SIZE
"""The server holds one step's completions at a time."""
TOKEN_SECONDS = 0.008
MEAN_LENGTH = 128
SIGMA = 0.8
MAX_NEW_TOKENS = 4 * MEAN_LENGTH
MODES = {"synchronous": "trainer.max_lag=0", "overlap": "trainer.overlap=true", "max_lag=4": "trainer.max_lag=4"}
CLOCK = []
"""The times at which this process's run began, and ended each step."""


class SleepingTrainer(rlplug.Loss):
    vanishes = True  # With the advantages all 0, the real passes are skipped.

    @rlplug.hookimpl
    def rlplug_run_start(self):
        CLOCK.append(time.perf_counter())

    @rlplug.hookimpl
    def rlplug_step_end(self):
        CLOCK.append(time.perf_counter())

    def prepare(self, groups, runtime):
        tokens = sum(len(turn.ids) for group in groups for turn in group.turns)
        time.sleep(tokens * TOKEN_SECONDS / SLOTS)
        return rlplug.Prepared()

    def compute(self, inputs, xp):
        return rlplug.LossOutput(-inputs.advantages * inputs.logprobs)


class Tied(rlplug.Reward):
    def score(self, turn):
        return 0.0


def simulate(steps, mode):
    logging.disable(logging.WARNING)
    CLOCK.clear()
    with tempfile.TemporaryDirectory() as folder:
        server = stand_in.overrides(
            folder, token_seconds=TOKEN_SECONDS, slots=SLOTS, mean_length=MEAN_LENGTH, sigma=SIGMA
        )
        loss = SleepingTrainer()
        loss.mismatch.mode = "token_truncate"
        result = rlplug.train(
            *server,
            f"sampler.max_requests={SLOTS + 2 * GROUP_SIZE}",  # Each update sends all that are at the server again.
            *("model=scratch", "model.width=32", "model.layers=1", "model.context=1024", "task=countdown"),
            *("backend=torch", "backend.device=cpu", "backend.precision=fp32"),
            *(f"generator.group_size={GROUP_SIZE}", f"generator.max_new_tokens={MAX_NEW_TOKENS}"),
            *(f"trainer.steps={steps}", f"trainer.prompts_per_step={PROMPTS}", MODES[mode]),
            *("trainer.eval_every=0", "trainer.checkpoint_every=0"),
            loss=loss,
            reward=Tied(),
            run_dir=Path(folder, "run"),
        )
    # The first step waits for the server to start, within `time/refresh`.
    seconds = CLOCK[-1] - CLOCK[0] - result.series("time/refresh")[0]
    return {
        "tokens an hour": 3600 * result.series("tokens/total")[-1] / seconds,
        "mean length": fmean(result.series("length/mean")),
        "mean lag": fmean(result.series("policy_lag") or [0]),
        "dropped groups": sum(result.series("groups/stale")),
        "trainer idle": fmean(result.series("time/trainer_idle_share") or [float("nan")]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20)
    with ProcessPoolExecutor(len(MODES)) as pool:
        results = dict(zip(MODES, pool.map(partial(simulate, parser.parse_args().steps), MODES), strict=True))
    for mode, measured in results.items():
        print(f"{mode:12}", ", ".join(f"{name} {value:.4g}" for name, value in measured.items()))
    lagged = results.pop("max_lag=4")
    for mode, measured in results.items():
        speed = lagged["tokens an hour"] / measured["tokens an hour"]
        length = lagged["mean length"] / measured["mean length"] - 1
        print(f"max_lag=4 against {mode}: {speed:.2f} times the tokens an hour, and a mean length of {length:+.1%}")


if __name__ == "__main__":
    main()
