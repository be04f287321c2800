"""`reward=code`: finds the program in a completion, and runs its task's tests on it in the sandbox."""

import hashlib
import logging
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from rlplug import Config, Reward, RlplugError, Runtime, Task, Turn, option
from rlplug.toolkit import CompletionReader, in_threads
from rlplug_sandbox.cases import (
    TEST_COLUMNS,
    CallCase,
    Case,
    StdioCase,
    UnreadableTests,
    contradiction,
    read_cases,
    tested_names,
)
from rlplug_sandbox.harness.job import Report, Tests
from rlplug_sandbox.harness.tolerance import same_output
from rlplug_sandbox.programs import find_program
from rlplug_sandbox.runner import Runner
from rlplug_sandbox.sandbox import NotStarted, Sandbox, last_line
from rlplug_sandbox.stubs import stub_of

logger = logging.getLogger("rlplug.sandbox")
TASKS_CHECKED_IN_SETUP = 200
"""`setup` reads the tests of at most this many tasks, evenly spaced, to find a wrong column early."""
_NO_TESTS = "the task has no tests"
_IDLE_PROGRAM = "def __getattr__(name):\n    return lambda *args, **kwargs: None"


@dataclass(frozen=True)
class TaskTests:
    """A task's cases, and why its programs cannot be graded, if so."""

    cases: list[Case]
    obstacle: str | None = None
    sandbox_failed: bool = False
    """The obstacle is the machine's, and not the task's."""


@dataclass(frozen=True)
class ProgramGrade:
    """A program's score, and a note for the rollout's record, such as its first failure."""

    score: float
    note: str


@dataclass(kw_only=True)
class Code(Reward):
    """1 if the completion's Python program passes all the task's tests in a sandbox, else 0.

    The program is the last `python` block after any reasoning that defines what the tests use, or that reads stdin.
    Helpers from earlier blocks are included, and a completion without a block is taken whole. If the prompt has a stub,
    its imports come first, and with an `entry_point` column the completion may be just the function's body.

    Printed output is compared line for line, without white space at the ends of lines. A float may differ by 1e-6, plus
    1e-9 of its size, and one below 1e-6 must match to six digits. Integers must be equal. In a file of pytest or
    unittest tests, values are compared as the test says.

    A task is left out, and counted in `reward/code/left_out`, if its tests cannot tell a right program from a wrong
    one:

    - They are missing or unreadable, or expect two outputs for one input.
    - An empty program passes them, or one whose functions all return None.
    - They fail without using the program, because they need a missing package, a file, a subprocess or the network.
    - They take longer than the timeout by themselves, or call the program over 400,000 times at the default timeout.
    - All of them are skipped, or one never runs to its end.
    - They run the program's text with `exec`, `sympify` or the like, by which it could fake a pass.

    These checks need no solution, so they miss a wrong expected value. A run is refused if its first 200 tasks would
    all be left out, or if one has test code without any test in it.
    """

    may_change = ("workers",)  # A resumed run may change this.

    tests_key: str | None = None
    """The column with the tests. By default, the first that has a name known from the common data sets."""
    partial: bool = False
    """Scores the share of the tests that pass. Those that pytest collects in one file divide that file's share."""
    max_tests: int | None = option(None, at_least=1)
    """Runs at most this many of a task's tests, from the first."""
    workers: int | None = option(None, at_least=1)
    """How many programs run at a time. By default, one for each core."""
    sandbox: Sandbox = field(default_factory=Sandbox)
    _idle_runners: list[Runner] = field(default_factory=list, init=False, repr=False, compare=False)
    _obstacles: dict[bytes, str | None] = field(default_factory=dict, init=False, repr=False, compare=False)
    """By the hash of a task's cases. A task's id may occur in several data sets."""
    _logged_obstacles: set[str | None] = field(default_factory=set, init=False, repr=False, compare=False)

    def check(self, config: Config) -> None:
        if self.tests_key is not None and not self.tests_key.strip():
            raise RlplugError(f"{self.config_key}.tests_key must name a column.")

    def setup(self, runtime: Runtime) -> None:
        self.sandbox.require(f"{self.config_key}.sandbox")
        self._reader = CompletionReader(runtime.tokenizer)
        own_tasks = []
        for task in runtime.tasks:
            if any(reward is self for reward in runtime.rewards_of(task).values()):
                own_tasks.append(task)
        stride = len(own_tasks) // TASKS_CHECKED_IN_SETUP + 1
        sample = own_tasks[::stride]
        read = [self._read(task) for task in sample]
        if not sample:
            return
        if all(tests.obstacle == _NO_TESTS for tests in read):
            raise RlplugError(
                f"The tasks have no tests under {self.tests_key or ', '.join(TEST_COLUMNS)}. "
                f"Set {self.config_key}.tests_key to one of their columns: {', '.join(sample[0].data) or 'none':.300}."
            )
        if all(self._checked(tests).obstacle for tests in read):
            raise RlplugError(
                f"None of the {len(sample)} tasks that were tried can be graded. "
                f"In {sample[0].id}, {self._checked(read[0]).obstacle}."
            )

    def close(self) -> None:
        while self._idle_runners:
            self._idle_runners.pop().close()

    def extracted_answer(self, turn: Turn) -> str | None:
        """The program: the Python that follows the reasoning, without drafts and usage examples."""
        return self._program(turn, self._read_later(turn.task).cases)

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float | None]:
        """The score is None for a task that is left out, and NaN where the sandbox did not start."""
        threads = self.workers or _cpu_count()
        tasks = {turn.task.id: turn.task for turn in turns}
        read = [self._read_later(task) for task in tasks.values()]
        tests = dict(zip(tasks, in_threads(self._checked, read, threads=threads), strict=True))
        left_out = [task_id for task_id in tasks if tests[task_id].obstacle and not tests[task_id].sandbox_failed]
        runtime.count(f"reward/{self.label}/left_out", len(left_out))
        for task_id in left_out:
            self._log_once(task_id, tests[task_id].obstacle)

        def grade_job(job: tuple[str, str | None]) -> ProgramGrade:
            task_id, program = job
            obstacle = tests[task_id].obstacle
            return ProgramGrade(math.nan, obstacle) if obstacle else self.grade(program, tests[task_id].cases)

        # A job is a task's id and a program. Equal programs run once.
        jobs = [(turn.task.id, self._program(turn, tests[turn.task.id].cases)) for turn in turns]
        distinct_jobs = list(dict.fromkeys(jobs))
        grades = dict(zip(distinct_jobs, in_threads(grade_job, distinct_jobs, threads=threads), strict=True))

        for turn, job in zip(turns, jobs, strict=True):
            grade = grades[job]
            turn.info[f"{self.label}/result"] = grade.note
            runtime.log(f"reward/{self.label}/timeouts", grade.note.endswith(": timeout"))
            if math.isnan(grade.score):
                turn.reward_failed = True  # The task or the machine is the cause, and not the program.
            else:
                turn.correct = grade.score == 1
                turn.correct_by_answer = False  # Tests decide, and a matching answer cannot overrule them.
        return [None if task_id in left_out else grades[task_id, program].score for task_id, program in jobs]

    def grade(self, program: str | None, cases: Sequence[Case]) -> ProgramGrade:
        """Runs the cases in order. Without `partial`, it stops at the first that fails."""
        if not cases:
            return ProgramGrade(math.nan, _NO_TESTS)
        if program is None:
            return ProgramGrade(0.0, "no program")
        failures = []
        passed = 0.0
        for number, case in enumerate(cases, 1):
            try:
                report = self._run(program, case, self.partial)
            except NotStarted as error:
                return ProgramGrade(math.nan, f"the sandbox did not start ({error})")
            passed += report.share_passed
            if report.failure:
                failures.append(f"test {number} of {len(cases)}: {report.failure}")
                if not self.partial:
                    return ProgramGrade(0.0, failures[0])
        if not failures:
            return ProgramGrade(1.0, "passed")
        return ProgramGrade(passed / len(cases), failures[0])

    def _log_once(self, task_id: str, obstacle: str | None) -> None:
        if obstacle not in self._logged_obstacles:
            self._logged_obstacles.add(obstacle)
            logger.info("Task %s is left out, as any like it will be: %s.", task_id, obstacle)

    def _program(self, turn: Turn, cases: Sequence[Case]) -> str | None:
        text = self._reader.after_reasoning(turn)
        if not text or not text.strip():
            return None
        with warnings.catch_warnings(action="ignore"):  # Python's parser warns of such things as "\d" in a string.
            return find_program(text, stub_of(turn.task), tested_names(cases))

    def _read(self, task: Task) -> TaskTests:
        """Refuses a task whose code holds no test."""
        try:
            with warnings.catch_warnings(action="ignore"):  # As in `_program`.
                cases = read_cases(task, self.tests_key)[: self.max_tests]
        except UnreadableTests as error:
            return TaskTests([], str(error))
        return TaskTests(cases, None if cases else _NO_TESTS)

    def _read_later(self, task: Task) -> TaskTests:
        """`setup` has read only some tasks, and one odd row must not end a long run."""
        try:
            return self._read(task)
        except RlplugError as error:
            return TaskTests([], str(error).rstrip("."))

    def _checked(self, tests: TaskTests) -> TaskTests:
        """Finds out, once for each task, whether its tests can tell right programs from wrong ones."""
        if tests.obstacle:
            return tests
        key = hashlib.sha256(ascii(tests.cases).encode()).digest()
        if key not in self._obstacles:
            try:
                self._obstacles[key] = self._obstacle(tests.cases)
            except NotStarted as error:
                return replace(tests, obstacle=f"the sandbox did not start ({error})", sandbox_failed=True)
        return replace(tests, obstacle=self._obstacles[key])

    def _obstacle(self, cases: Sequence[Case]) -> str | None:
        for case in cases:
            if isinstance(case, Tests):
                with self._runner() as runner:
                    obstacle = runner.obstacle(case)
                if obstacle:
                    return obstacle
        if not any(self._run("", case, run_all=False).failure for case in cases):
            return "an empty program passes the task's tests"
        if all(isinstance(case, Tests) and not self._run(_IDLE_PROGRAM, case, run_all=False).failure for case in cases):
            return "a program whose functions do nothing passes the task's tests"
        return contradiction(cases)

    def _run(self, program: str, case: Case, run_all: bool) -> Report:
        if not isinstance(case, StdioCase):
            with self._runner() as runner:
                return runner.run(program, case.tests if isinstance(case, CallCase) else case, run_all)

        # A right output may be longer than the expected one, by white space or by more digits.
        room = self.sandbox.max_output_bytes + 4 * len(case.expected)
        execution = replace(self.sandbox, max_output_bytes=room).run(program, case.stdin)
        if execution.status == "not_started":
            raise NotStarted(last_line(execution.stderr))
        if execution.status != "ok":
            return Report(0.0, last_line(execution.stderr) if execution.status == "error" else execution.status)
        return Report(1.0, None) if same_output(execution.stdout, case.expected) else Report(0.0, "wrong output")

    @contextmanager
    def _runner(self) -> Iterator[Runner]:
        """A runner that no other thread is using. It is kept for the next test, unless it has failed."""
        try:
            runner = self._idle_runners.pop()
        except IndexError:
            runner = Runner(self.sandbox)
        try:
            yield runner
        except BaseException:
            runner.close()
            raise
        self._idle_runners.append(runner)


def _cpu_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
