import math
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from rlplug import Config, Reward, RlplugError, Runtime, Turn, option
from rlplug.toolkit import CompletionReader, in_threads
from rlplug_sandbox import remote_calls
from rlplug_sandbox.cases import KEYS, Asserted, Case, Printed, read_cases, stub_of
from rlplug_sandbox.sandbox import Sandbox

_FENCED = re.compile(r"```[ \t]*(\w*)[^\n`]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
TRIED_AT_THE_START = 200
NOT_STARTED = "not_started"


@dataclass(frozen=True)
class Grade:
    score: float
    note: str


@dataclass(kw_only=True)
class Code(Reward):
    """1 if the completion's Python program passes all the task's tests in a sandbox, else 0."""

    may_change = ("workers",)

    tests_key: str | None = None
    """The column with the tests. By default, that of a known data set."""
    partial: bool = False
    """Gives the share of the tests that pass."""
    max_tests: int | None = option(None, at_least=1)
    """The first so many of a task's tests."""
    workers: int | None = option(None, at_least=1)
    """The programs that run at a time. By default, one for each core."""
    sandbox: Sandbox = field(default_factory=Sandbox)

    def check(self, config: Config) -> None:
        if self.tests_key is not None and not self.tests_key.strip():
            raise RlplugError(f"{self.config_key}.tests_key must name a column.")

    def setup(self, runtime: Runtime) -> None:
        self.sandbox.require(f"{self.config_key}.sandbox")
        self._reader = CompletionReader(runtime.tokenizer)
        own = [task for task in runtime.tasks if any(x is self for x in runtime.rewards_of(task).values())]
        sample = own[:: len(own) // TRIED_AT_THE_START + 1]
        if sample and not sum(len(read_cases(task, self.tests_key)) for task in sample):
            raise RlplugError(
                f"The tasks have no tests under {self.tests_key or ', '.join(KEYS)}. "
                f"Set {self.config_key}.tests_key to "
                f"one of their columns: {', '.join(sample[0].data) or 'none':.300}."
            )

    def extracted_answer(self, turn: Turn) -> str | None:
        """The last fenced block of Python, or without any fence all that follows the reasoning."""
        if not (text := self._reader.after_reasoning(turn)) or not text.strip():
            return None
        stub = stub_of(turn.task)
        if blocks := [x[2] for x in _FENCED.finditer(text) if x[1].lower() in ("", "python", "python3", "py")]:
            return f"{stub}\n{textwrap.dedent(blocks[-1])}" if stub else textwrap.dedent(blocks[-1])
        return None if "```" in text else stub + text

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float]:
        """NaN for a task without tests, and where the sandbox did not start."""
        tasks = {turn.task.id: turn.task for turn in turns}
        cases = {name: read_cases(task, self.tests_key)[: self.max_tests] for name, task in tasks.items()}
        jobs = {turn: (turn.task.id, self.extracted_answer(turn)) for turn in turns}
        queue, grades = iter(list(dict.fromkeys(jobs.values()))), {}

        def work(_: int) -> None:
            for name, program in queue:
                grades[name, program] = self.grade(program, cases[name])

        in_threads(work, range(self.workers or _cores()))
        for turn, job in jobs.items():
            turn.info[f"{self.label}/result"] = (grade := grades[job]).note
            runtime.log(f"reward/{self.label}/timeouts", grade.note.endswith(": timeout"))
            if not math.isnan(grade.score):
                turn.correct, turn.correct_by_answer = grade.score == 1, False
        return [grades[job].score for job in jobs.values()]

    def grade(self, program: str | None, cases: Sequence[Case]) -> Grade:
        if not cases:
            return Grade(math.nan, "the task has no tests")
        if program is None:
            return Grade(0.0, "no program")
        failures = []
        for number, case in enumerate(cases, 1):
            failure = self._prints(program, case) if isinstance(case, Printed) else self._holds(program, case)
            if failure == NOT_STARTED:
                return Grade(math.nan, "the sandbox did not start")
            failures += [f"test {number} of {len(cases)}: {failure}"] if failure else []
            if failures and not self.partial:
                return Grade(0.0, failures[0])
        return Grade(1 - len(failures) / len(cases), failures[0] if failures else "passed")

    def _prints(self, program: str, case: Printed) -> str | None:
        if (done := self.sandbox.run(program, case.stdin)).status != "ok":
            return _last_line(done.stderr) if done.status == "error" else done.status
        return None if _lines(done.stdout) == _lines(case.expected) else "wrong output"

    def _holds(self, program: str, case: Asserted) -> str | None:
        calls = f"serve({program!r})", f"examine({case.helpers!r}, {case.tests!r}, {case.entry_point!r})"
        solution, tests = self.sandbox.run_pair(*(f"{_both_ends()}\n{call}" for call in calls))
        if tests.status == "ok" and _last_line(tests.stderr) == remote_calls.PASSED:
            return None
        if solution.status == "too_much_output":  # Perhaps before the tests have even started.
            return solution.status
        if tests.status not in ("ok", "error") or solution.status == NOT_STARTED:
            return NOT_STARTED if solution.status == NOT_STARTED else tests.status
        return _last_line(solution.stderr if "The solution ended" in tests.stderr and solution.stderr else tests.stderr)


@cache
def _both_ends() -> str:
    return Path(remote_calls.__file__).read_text(encoding="utf-8")


def _lines(text: str) -> list[str]:
    """Only white space at the end of a line, or of the whole, makes no difference."""
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _last_line(stderr: str) -> str:
    return stderr.strip().rpartition("\n")[2][:200] or "error"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
