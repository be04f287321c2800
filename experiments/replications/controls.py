"""Does the proving ground find an effect that is there, and none that is not?"""

import argparse
from pathlib import Path

import numpy as np

import rlplug
from rlplug.cli.compare import text_of
from rlplug.cli.prove import GROUND, job_in, run_jobs
from rlplug.comparison.inference import differences
from rlplug.comparison.runs import load_runs

HANDICAP = f"advantage={Path(__file__).with_name('handicap.py')}:Handicap"
BRIEF = "trainer.steps=12", "trainer.lr=0.00045"
"""As in the claims, at GRPO's best learning rate there."""
SPLITS = 2000


def rewards(jobs: list[rlplug.Config], evaluation: int) -> np.ndarray:
    runs, _ = load_runs([str(job.run_dir) for job in jobs])
    return np.array([run.series("eval/reward")[evaluation]["eval/reward"] for run in runs])


def false_claims(finals: np.ndarray, seeds: int, paired: bool) -> float:
    """The share of random splits into two sets of so many runs that are said to differ."""
    rng, claimed = np.random.default_rng(0), 0
    for _ in range(SPLITS):
        one, other = rng.permutation(finals)[: 2 * seeds].reshape(2, seeds)
        (found,) = differences(dict(enumerate(one)), [dict(enumerate(other, 0 if paired else seeds))])
        claimed += found.verdict != "unclear"
    return claimed / SPLITS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run-dir", type=Path, default=Path("runs/replications"))
    root = parser.parse_args().run_dir
    whole = [job_in(root, [GROUND], ["algorithm=grpo", f"seed={seed}"]) for seed in range(10)]
    grpo = [job_in(root, [GROUND], ["algorithm=grpo", *BRIEF, f"seed={seed}"]) for seed in range(40)]
    handicapped = [job_in(root, [GROUND], [HANDICAP, *BRIEF, f"seed={seed}"]) for seed in range(10)]
    run_jobs(root, whole + handicapped + grpo)

    gains, finals = rewards(whole, -1) - rewards(whole, 0), rewards(grpo, -1)
    print(f"GRPO raises pass@1 from {rewards(whole, 0).mean():.3f}, by {gains.min():.3f} to {gains.max():.3f}.")
    print(f"Forty brief runs end at {finals.mean():.3f}, with a deviation of {finals.std(ddof=1):.3f}.")
    for seeds in (3, 5, 10, 20):
        paired, unpaired = (false_claims(finals, seeds, paired) for paired in (True, False))
        print(f"Splits of {seeds} and {seeds} claim a difference: {paired:.1%} paired, {unpaired:.1%} unpaired.")
    folders = [str(job.run_dir) for job in grpo[:10] + handicapped]
    print(text_of(rlplug.compare(*folders, baseline=folders[0])))


if __name__ == "__main__":
    main()
