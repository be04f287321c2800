"""`reward=code` gives the verdicts of plain pytest, on the programs and tests in `sandbox_pairs.txt`."""

import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from rlplug_sandbox import Code, Sandbox
from rlplug_sandbox.cases import read_cases

from rlplug import Task

QUICK = (
    *("parametrize", "class", "fixture", "async test", "unittest", "generated tests"),
    *("numbers and dates", "collections", "namedtuple", "arrays", "dataclass", "own exceptions"),
    *("functions as arguments", "the tests' classes", "usage after the solution"),
    *("an autouse fixture that resets the program", "an equality that must not hold"),
    *("the identity of tuples, strings and numbers", "json of the program's list and dict"),
    *("one random stream on both sides", "eval of the program's text", "tests that are always skipped"),
)
PLAIN_PYTEST = """
import json, os, pytest, sys
passed = []
for folder in sys.argv[1:]:
    if os.fork() == 0:
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        plugins = ["--disable-plugin-autoload", "-p", "anyio.pytest_plugin", "-o", "anyio_mode=auto"]
        os._exit(pytest.main(["-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider", *plugins, "test_it.py"]))
    passed.append(os.waitstatus_to_exitcode(os.wait()[1]) in (0, 5))  # With 5, it had only top-level assertions.
print(json.dumps(passed))
"""


def read_pairs(file):
    """By name: the right program, the wrong one, and the tests."""
    text = Path(__file__).with_name(file).read_text()
    pairs = {}
    for name, right, old, new, tests in re.findall(
        r"=== (.*?)\n(.*?)--- (.*?) -> (.*?)\n(.*?)(?=\n===|\Z)", text, re.S
    ):
        assert old in right, name
        pairs[name] = right, right.replace(old, new), tests
    return pairs


PAIRS = read_pairs("sandbox_pairs.txt")
DIFFERENCES = read_pairs("sandbox_differences.txt")


@pytest.fixture(scope="module")
def reward():
    with closing(Code(sandbox=Sandbox(timeout=60))) as reward:
        yield reward


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in PAIRS])
def test_the_right_program_passes_and_the_wrong_one_fails(reward, name):
    right, wrong, tests = PAIRS[name]
    cases = read_cases(Task("t", "p", data={"test": tests}), None)
    assert reward.grade(right, cases).note == "passed"
    assert reward.grade(wrong, cases).score == 0
    assert reward._obstacle(cases) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENCES)
def test_known_differences_in_which_the_right_program_fails_too(reward, name):
    """`docs/internals/sandbox.md` lists each. Once one is mended, it belongs in `sandbox_pairs.txt`."""
    right, wrong, tests = DIFFERENCES[name]
    cases = read_cases(Task("t", "p", data={"test": tests}), None)
    assert reward.grade(right, cases).score == reward.grade(wrong, cases).score == 0
    assert reward._obstacle(cases) is None


@pytest.mark.slow
def test_plain_pytest_passes_all_the_right_programs_and_no_wrong_one(tmp_path):
    folders = []
    for name, (right, wrong, tests) in (PAIRS | DIFFERENCES).items():
        for kind, program in ("right", right), ("wrong", wrong):
            folder = tmp_path / f"{name} {kind}"
            folder.mkdir()
            (folder / "solution.py").write_text(program)
            star = "" if "import solution\nassert" in tests else "from solution import *\n"
            (folder / "test_it.py").write_text(star + tests)
            folders.append(folder)
    done = subprocess.run([sys.executable, "-c", PLAIN_PYTEST, *folders], capture_output=True, text=True, check=True)
    passed = [folder.name for folder, ok in zip(folders, json.loads(done.stdout), strict=True) if ok]
    assert len(folders) >= 60 and passed == [f"{name} right" for name in PAIRS | DIFFERENCES]
