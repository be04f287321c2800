"""`rlplug compare FOLDER...`"""

import argparse
import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlplug.comparison.formats import FORMATS
from rlplug.comparison.report import compare
from rlplug.comparison.table import LEGEND, table
from rlplug.toolkit.terminal import printable, say


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rlplug compare", description="Groups runs by what differs, and tests each group against a baseline."
    )
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="runs, sweeps, or folders that hold them")
    parser.add_argument("--baseline", help="such as grpo or loss=clipped; by default GRPO, or else the first by name")
    parser.add_argument("--metric", default="eval/reward", help="what is compared (default: %(default)s)")
    parser.add_argument(
        "--summary",
        choices=["final", "auc", "tokens", "seconds"],
        default="final",
        help="the last value, the mean over the run, or the cost of reaching --threshold",
    )
    parser.add_argument("--threshold", type=float, metavar="X", help="for --summary tokens or seconds")
    parser.add_argument("--lower-is-better", action="store_true", default=None, help="by default only for a loss")
    parser.add_argument("--margin", type=float, metavar="X", help="allows the verdict: equivalent within ±X")
    parser.add_argument("--tune", metavar="KEY", help="takes each method at its best value of KEY, such as trainer.lr")
    parser.add_argument("--tuning-seeds", type=int, nargs="+", metavar="N", help="by default the lowest third")
    parser.add_argument("--tuning-metric", metavar="METRIC", help="by default what is compared")
    parser.add_argument("--format", choices=FORMATS, help="print only the table, in this form")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")
    parser.add_argument("--html", type=Path, help="the page (default: comparison.html, in the sweep or else here)")
    parser.add_argument("--plot", type=Path, help="also write the page's plot as a PNG")
    options = parser.parse_intermixed_args(arguments)
    first = Path(options.folders[0]).expanduser()
    one_sweep = len(options.folders) == 1 and not (first / "run.json").exists()
    options.html = options.html or (first if one_sweep else Path()) / "comparison.html"
    settings = {key: value for key, value in vars(options).items() if key not in ("folders", "json", "format")}
    summary = compare(*options.folders, **settings)
    print(json.dumps(summary) if options.json else printable(FORMATS.get(options.format, text_of)(summary)))
    for note in summary["notes"] if options.format else ():
        say(note)
    say(f"The curves and samples are in {options.html}.")


def text_of(summary: Mapping[str, Any]) -> str:
    rows = [[printable(cell, keep="") for cell in row] for row in table(summary)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    paragraphs = [
        ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows],
        textwrap.wrap(LEGEND, 100),
        summary["verdicts"],
        [f"Left out: {path} ({why})" for path, why in summary["left_out"].items()] + summary["notes"],
    ]
    return "\n\n".join("\n".join(printable(line, keep="") for line in lines) for lines in paragraphs if lines)
