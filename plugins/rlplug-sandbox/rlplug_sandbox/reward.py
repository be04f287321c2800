import math
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path

from rlplug import Config, Reward, RlplugError, Runtime, Turn, option
from rlplug.toolkit import CompletionReader, in_threads
from rlplug_sandbox import remote_calls
from rlplug_sandbox.cases import KEYS, Asserted, Case, Printed, read_cases, stub_of
from rlplug_sandbox.sandbox import Execution, Sandbox

_FENCED = re.compile(
    r"(?:^[ \t]*|(?=```\w+\s*$))```[ \t]*(\w*)[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t\r]*$)", re.DOTALL | re.MULTILINE
)
"""A fence begins or ends its line. One within a sentence is only mentioned."""
TRIED_AT_THE_START = 200


class NotStarted(Exception):
    """The sandbox did not start, which says nothing about the program."""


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
        stub, blocks = stub_of(turn.task), [(x[1].lower(), x[2]) for x in _FENCED.finditer(text)]
        # After a program that is marked as Python, a block without a language shows its output.
        marked = [code for language, code in blocks if language in ("python", "python3", "py")]
        if not (programs := marked or [code for language, code in blocks if not language]):
            return None if "```" in text else stub + text
        code = programs[-1]
        is_body = stub and code.lstrip("\n")[:1].isspace() and f"def {turn.task.data['entry_point']}" not in code
        code = code if is_body else textwrap.dedent(code)
        return f"{stub}\n{code}" if stub else code

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float]:
        """NaN for a task without usable tests, and where the sandbox did not start."""
        cases, unusable = dict[str, list[Case]](), dict[str, str]()
        for name, task in {turn.task.id: turn.task for turn in turns}.items():
            try:
                cases[name] = read_cases(task, self.tests_key)[: self.max_tests]
            except RlplugError as error:  # `setup` has read only some tasks, and one odd row must not end a long run.
                unusable[name] = str(error)
        jobs = {turn: (turn.task.id, self.extracted_answer(turn)) for turn in turns}
        distinct = dict.fromkeys([*(job for job in jobs.values() if job[0] in cases), *((name, "") for name in cases)])
        queue, grades = iter(list(distinct)), {}

        def work(_: int) -> None:
            for name, program in queue:
                grades[name, program] = self.grade(program, cases[name])

        in_threads(work, range(self.workers or _cores()))
        unusable |= {name: "an empty program passes the task's tests" for name in cases if grades[name, ""].score == 1}
        found = [Grade(math.nan, unusable[job[0]]) if job[0] in unusable else grades[job] for job in jobs.values()]
        for turn, grade in zip(turns, found, strict=True):
            turn.info[f"{self.label}/result"] = grade.note
            runtime.log(f"reward/{self.label}/timeouts", grade.note.endswith(": timeout"))
            if not math.isnan(grade.score):
                turn.correct, turn.correct_by_answer = grade.score == 1, False
        return [grade.score for grade in found]

    def grade(self, program: str | None, cases: Sequence[Case]) -> Grade:
        if not cases:
            return Grade(math.nan, "the task has no tests")
        if program is None:
            return Grade(0.0, "no program")
        try:
            failures = list(islice(self._failures(program, cases), None if self.partial else 1))
        except NotStarted:
            return Grade(math.nan, "the sandbox did not start")
        if not failures:
            return Grade(1.0, "passed")
        return Grade(1 - len(failures) / len(cases) if self.partial else 0.0, failures[0])

    def _failures(self, program: str, cases: Sequence[Case]) -> Iterator[str]:
        for number, case in enumerate(cases, 1):
            if failure := self._prints(program, case) if isinstance(case, Printed) else self._holds(program, case):
                yield f"test {number} of {len(cases)}: {failure}"

    def _prints(self, program: str, case: Printed) -> str | None:
        if (done := self.sandbox.run(program, case.stdin)).status != "ok":
            return _cause(done)
        return None if _lines(done.stdout) == _lines(case.expected) else "wrong output"

    def _holds(self, program: str, case: Asserted) -> str | None:
        serve = f"serve({case.preamble!r}, {program!r})"
        examine = f"examine({case.helpers!r}, {case.tests!r}, {case.entry_point!r})"
        solution, tests = self.sandbox.run_pair(*(f"{_both_ends()}\n{call}" for call in (serve, examine)))
        if tests.status == "ok" and _last_line(tests.stderr) == remote_calls.PASSED:
            return None
        has_ended = "The solution ended" in tests.stderr and solution.stderr
        return _cause(solution if has_ended or solution.status == "not_started" else tests)


def _cause(failed: Execution) -> str:
    if failed.status == "not_started":
        raise NotStarted
    return _last_line(failed.stderr) if failed.status in ("ok", "error") else failed.status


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
