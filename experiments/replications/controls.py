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
SPLITS = 2000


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
    root, lr = parser.parse_args().run_dir, f"trainer.lr={rlplug.configure(GROUND).trainer.lr}"
    grpo = [job_in(root, [GROUND], ["algorithm=grpo", lr, f"seed={seed}"]) for seed in range(40)]
    handicapped = [job_in(root, [GROUND], [HANDICAP, lr, f"seed={seed}"]) for seed in range(10)]
    run_jobs(root, grpo + handicapped)

    runs, _ = load_runs([str(job.run_dir) for job in grpo])
    firsts, finals = (np.array([run.series("eval/reward")[at]["eval/reward"] for run in runs]) for at in (0, -1))
    gains = finals - firsts
    print(f"GRPO raises pass@1 from {firsts.mean():.3f} to {finals.mean():.3f} (deviation {finals.std(ddof=1):.3f}).")
    print(f"Its least gain is {gains[:10].min():.3f} on the first ten seeds, and {gains.min():.3f} on all.")
    for seeds in (3, 5, 10, 20):
        paired, unpaired = (false_claims(finals, seeds, paired) for paired in (True, False))
        print(f"Splits of {seeds} and {seeds} claim a difference: {paired:.1%} paired, {unpaired:.1%} unpaired.")
    folders = [str(job.run_dir) for job in grpo[:10] + handicapped]
    print(text_of(rlplug.compare(*folders, baseline=folders[0])))


if __name__ == "__main__":
    main()
