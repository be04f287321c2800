"""`rlplug train [OVERRIDES]`: parses the flags, which are Hydra's own and `--dry-run`, for `hydra_app.py`."""

import argparse
from collections.abc import Sequence

from rlplug.config.registry import registry
from rlplug.interfaces.hookspecs import KEYS, PRESET_KINDS
from rlplug.interfaces.secrets import mask_message

INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
EXAMPLES = """examples:
  rlplug train
  rlplug train task=gsm8k 'reward=[math,exact]' reward.exact.weight=0.5 trainer.steps=100
  rlplug train task=file task.path=rows.jsonl reward=python reward.python.function=score.py:score
  rlplug train loss=my_loss.py:MyLoss --dry-run
  rlplug train --config-dir conf --config-name mine
  rlplug train run_dir=runs/first resume=true trainer.steps=60
  rlplug train -m seed=0,1,2 trainer.lr=3e-6,1e-5 run_dir=runs/rates

`rlplug train --cfg job` prints every key, and `rlplug list KIND=NAME` explains a component's options.
"""


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rlplug train",
        description="Trains a model. Overrides follow Hydra's grammar.",
        epilog=f"config groups (GROUP=NAME):\n{_config_groups()}\n\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", default=[])
    parser.add_argument("-m", "--multirun", action="store_true", help="run each combination of the listed values")
    parser.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config and stop")
    parser.add_argument("-p", "--package", help="with --cfg, print only this section")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve the hydra section too")
    parser.add_argument(
        "-cd", "--config-dir", "-cp", "--config-path", metavar="FOLDER", help="look for configs and their groups here"
    )
    parser.add_argument(
        "-cn", "--config-name", metavar="NAME", help="start from this config: a name in --config-dir, or a file"
    )
    parser.add_argument(
        "-i", "--info", nargs="?", const="all", choices=INFO, help="print what Hydra composes, and stop"
    )
    parser.add_argument("--dry-run", action="store_true", help="show prompts, completions and rewards; write nothing")
    options, unknown_flags = parser.parse_known_intermixed_args(arguments)
    if unknown_flags:  # argparse's own message would quote --api-key=... in full.
        parser.error(mask_message(f"unrecognized arguments: {' '.join(unknown_flags)}"))

    from rlplug.cli.hydra_app import launch  # After parsing, so that --help is quick.

    launch(options)


def _config_groups() -> str:
    """A line for each group, with the names that it offers."""
    lines = []
    for kind in [*PRESET_KINDS, *KEYS]:
        names = sorted(registry().entries[kind])
        if names:
            lines.append(f"  {KEYS.get(kind, kind)}: {', '.join(names)}")
    return "\n".join(lines)
