"""`rlplug export RUN OUT [--push REPO]`: the command line of `rlplug.export` and `rlplug.push`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rlplug.api import PUSH_TIMEOUT, export
from rlplug.toolkit.terminal import say

EXAMPLES = """examples:
  rlplug export runs/first merged
  rlplug export runs/first best --best
  rlplug export runs/first adapter --adapter --push USER/NAME
  rlplug export merged --push USER/NAME --public    # an export that is written already
"""


def main(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    if options.push is None:
        _export(options)
        return

    from rlplug.api.pushing import Destination, push_export

    # A mistake in these shows before the export, which may take minutes.
    destination = Destination(options.push, options.public, options.replace, options.timeout)
    folder = Path(options.run).expanduser() if options.out is None else _export(options)
    address = push_export(folder, destination)
    say(f"Pushed {folder} to {address}, which is {'public' if options.public else 'private'}.")


def _export(options: argparse.Namespace) -> Path:
    folder = export(
        options.run,
        options.out,
        *options.overrides,
        adapter=options.adapter,
        policy=options.policy,
        dtype=options.dtype,
        best=options.best,
    )
    say(f"Wrote {folder}.")
    return folder


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="rlplug export",
        description="Writes merged weights that transformers and mlx-lm load, or a PEFT adapter, with a model card.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("run", metavar="RUN", help="a run or a checkpoint; with --push and no OUT, an earlier export")
    parser.add_argument("out", nargs="?", metavar="OUT", help="a new or empty folder")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[], help="such as backend=mlx")
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint, and not its last")
    parser.add_argument("--adapter", action="store_true", help="write the adapter alone")
    parser.add_argument("--policy", help="which policy, if the run has several")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="by default the 16-bit type that the run trained in, or else the type that its base model is stored in",
    )
    parser.add_argument("--push", metavar="REPO", help="upload it to this private repository on the Hugging Face hub")
    parser.add_argument("--public", action="store_true", help="push to a public repository")
    parser.add_argument("--replace", action="store_true", help="push in place of all that the repository holds")
    parser.add_argument(
        "--timeout", type=float, default=PUSH_TIMEOUT, metavar="SECONDS", help="how long the hub may stay silent"
    )
    options = parser.parse_intermixed_args(arguments)
    if options.push is None and (options.public or options.replace):
        parser.error("--public and --replace need --push REPO")
    shapes_export = options.best or options.adapter or options.policy or options.dtype
    if options.out is None and (options.push is None or shapes_export):
        parser.error("give OUT, the folder to write the export to")
    return options
