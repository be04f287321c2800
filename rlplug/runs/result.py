"""What a run returns."""

from dataclasses import dataclass
from pathlib import Path

from rlplug.runs.curves import curves_png


@dataclass(frozen=True)
class Result:
    run_dir: Path
    metrics: list[dict[str, float]]
    """The rows of `metrics.jsonl`."""

    def series(self, name: str) -> list[float]:
        """One metric, over the steps that have it."""
        return [row[name] for row in self.metrics if name in row]

    def _repr_png_(self) -> bytes | None:
        """Jupyter shows this."""
        return curves_png(self.metrics)
