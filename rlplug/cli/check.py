"""`rlplug check [PACKAGE]`"""

import argparse
import textwrap
from collections import Counter
from collections.abc import Sequence

from rlplug.config.registry import registry
from rlplug.interfaces.errors import RlplugError
from rlplug.testing.kit import check_each
from rlplug.toolkit.terminal import printable


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rlplug check", description="Checks that components are wired correctly, on a CPU and with no download."
    )
    parser.add_argument(
        "package", nargs="?", help="an installed package, or one KIND=NAME; by default every plugin, or else rlplug"
    )
    given = parser.parse_args(arguments).package
    plugins = sorted({plugin.package for plugin in registry().plugins} - {"rlplug"} | registry().broken.keys())
    outcomes: Counter[str] = Counter()
    for target in [given] if given else plugins or ["rlplug"]:
        for findings in check_each(target, {}):
            outcomes.update(finding.outcome for finding in findings)
            failed = any(finding.outcome == "failed" for finding in findings)
            passed = ", ".join(finding.check for finding in findings if finding.outcome == "passed")
            lines = [
                f"{'FAIL' if failed else 'ok':5}{findings[0].component}" + (f": passes {passed}" if passed else "")
            ]
            for finding in (finding for finding in findings if finding.outcome != "passed"):
                text = f"{finding.check} {finding.outcome}: {finding.detail}"
                lines += textwrap.wrap(text, 110, initial_indent=" " * 7, subsequent_indent=" " * 9)
            print(printable("\n".join(lines)), flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    if outcomes["failed"]:
        raise RlplugError('Mend what failed. If a check does not apply to a method, give it exempt = {"CHECK": "why"}.')
