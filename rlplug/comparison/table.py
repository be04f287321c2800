"""A comparison's table, for the terminal and the page."""

from collections.abc import Mapping, Sequence
from typing import Any

LEGEND = (
    "Results, with 95% intervals. Differences are from the baseline, paired by seed; "
    "p has Holm's correction. Tokens (generated) and time are a run's, without evaluation."
)


def table(summary: Mapping[str, Any]) -> list[list[str]]:
    """The header, then a row for each method."""
    rows = [["method", "seeds", summary["measure"], "difference", "p", "verdict", "tokens", "time"]]
    for method in summary["methods"]:
        against = ["", "", "baseline"]
        if difference := method["difference"]:
            p = "" if difference["p"] is None else f"{difference['p']:.2g}"
            against = [_estimate(difference["mean"], difference["interval"], "+"), p, difference["verdict"]]
        minutes, seconds = divmod(round(method["seconds"]), 60)
        costs = f"{method['tokens']:,.0f}", f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        rows.append(
            [
                method["label"],
                str(len(method["finals"])),
                _estimate(method["mean"], method["interval"]),
                *against,
                *costs,
            ]
        )
    return rows


def _estimate(mean: float, interval: Sequence[float] | None, sign: str = "") -> str:
    form = ".3f" if 1e-2 <= max(abs(bound) for bound in interval or [mean]) < 100 or mean == 0 else ".4g"
    return f"{mean:{sign}{form}}" + (f" ± {interval[1] - mean:{form}}" if interval else "")
