"""A comparison's table for other programs. Labels stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from typing import Any

from rlplug.comparison.table import table

_CSV_COLUMNS = (
    *("method", "seeds", "mean", "low", "high"),
    *("difference", "difference_low", "difference_high", "p", "verdict", "tokens", "seconds"),
)
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"≥": r"$\geq$", "≤": r"$\leq$", "<": "$<$", ">": "$>$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}


def as_csv(summary: Mapping[str, Any]) -> str:
    """With the numbers unrounded, and each in a column of its own."""
    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for method in summary["methods"]:
        difference = method["difference"] or {"mean": None, "interval": None, "p": None, "verdict": "baseline"}
        estimates = [x for each in (method, difference) for x in (each["mean"], *(each["interval"] or [None] * 2))]
        costs = method["tokens"], method["seconds"]
        writer.writerow(
            [method["label"], len(method["finals"]), *estimates, difference["p"], difference["verdict"], *costs]
        )
    return out.getvalue().rstrip("\n")


def as_markdown(summary: Mapping[str, Any]) -> str:
    header, *rows = ([re.sub(r"[\\`*_\[\]<>|$&]", r"\\\g<0>", _in_a_line(x)) for x in row] for row in table(summary))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def as_latex(summary: Mapping[str, Any]) -> str:
    """It needs the package booktabs."""

    def cell(text: str) -> str:
        return "".join(_LATEX.get(x, f"\\{x}" if x in "&%$#_{}" else x) for x in _in_a_line(text))

    header, *rows = (" & ".join(map(cell, row)) + r" \\" for row in table(summary))
    lines = [r"\begin{tabular}{lrrrrlrr}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines)


def _in_a_line(text: str) -> str:
    return " ".join(text.split())


FORMATS: dict[str, Callable[[Mapping[str, Any]], str]] = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}
