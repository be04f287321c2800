"""Tests the claims of claims.yaml on the proving ground. Finished runs are kept, and claims share them."""

import argparse
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

import rlplug
from rlplug.cli.compare import text_of
from rlplug.cli.prove import GROUND, job_in, run_jobs
from rlplug.comparison.measures import Measure
from rlplug.comparison.runs import Run, load_runs
from rlplug.comparison.tuning import best_value

HERE = Path(__file__).parent
TUNING_SEEDS = [100, 101]


@dataclass(frozen=True)
class Claim:
    claim: str
    source: str
    methods: list[str]
    """Each one's overrides. The first is the baseline."""
    metric: str
    expected: str
    """The verdict on the others that would bear the claim out."""
    seeds: int
    learning_rates: list[float]
    shared: str = ""
    measure: dict[str, Any] = field(default_factory=dict)
    """Further keywords of `rlplug.compare`. With them, the learning rate is chosen by the same measure."""

    def job(self, root: Path, method: str, lr: float, seed: int) -> rlplug.Config:
        return job_in(root, [GROUND], [*shlex.split(f"{method} {self.shared}"), f"trainer.lr={lr}", f"seed={seed}"])


def replicate(name: str, claim: Claim, root: Path) -> None:
    tuning = {
        method: {lr: [claim.job(root, method, lr, seed) for seed in TUNING_SEEDS] for lr in claim.learning_rates}
        for method in claim.methods
    }
    jobs = [job for by_rate in tuning.values() for own in by_rate.values() for job in own]
    run_jobs(root, jobs)
    chooser = Measure(claim.metric, **claim.measure) if claim.measure else Measure("eval/reward")
    best = {method: best_value(_loaded(by_rate), chooser) for method, by_rate in tuning.items()}
    tested = [claim.job(root, method, lr, seed) for method, lr in best.items() for seed in range(claim.seeds)]
    run_jobs(root, tested)

    def compare(**options: Any) -> str:
        folders = [str(job.run_dir) for job in [*tested, *jobs]]
        by = None if claim.measure else "eval/reward"
        options |= {"tune": "trainer.lr", "tuning_seeds": TUNING_SEEDS, "tuning_metric": by}
        return text_of(rlplug.compare(*folders, baseline=folders[0], **options))

    print(f"\n# {name}: {claim.claim}\nExpected: {claim.expected}. Learning rates: {best}\n")
    print(compare(metric=claim.metric, plot=HERE / f"{name}.png", **claim.measure))
    if claim.metric != "eval/reward":
        print(f"\n{compare()}")


def _loaded(by_rate: dict[float, list[rlplug.Config]]) -> dict[float, list[Run]]:
    return {lr: load_runs([str(job.run_dir) for job in jobs])[0] for lr, jobs in by_rate.items()}


def main() -> None:
    claims = {name: Claim(**fields) for name, fields in yaml.safe_load((HERE / "claims.yaml").read_bytes()).items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*claims, "all"], metavar="CLAIM", help=", ".join([*claims, "all"]))
    parser.add_argument("--run-dir", type=Path, default=Path("runs/replications"))
    options = parser.parse_args()
    for name in claims if "all" in options.names else options.names:
        replicate(name, claims[name], options.run_dir)


if __name__ == "__main__":
    main()
