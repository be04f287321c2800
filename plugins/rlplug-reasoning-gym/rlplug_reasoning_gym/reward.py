"""`reward=reasoning_gym`: scores an answer with its data set's own scorer, in a worker process or the sandbox."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from rlplug import Reward, RlplugError, Runtime, Turn, option
from rlplug.toolkit import CompletionReader, Worker, WorkerError, boxed_answer
from rlplug_reasoning_gym.tasks import SECONDS_TO_GENERATE, start_library

if TYPE_CHECKING:
    from rlplug_sandbox import Sandbox


class ScoringJob(NamedTuple):
    """An answer to score, and what identifies its entry in reasoning-gym."""

    dataset: str
    seed: int
    options: str
    entry: int
    answer: str


Result: TypeAlias = tuple[float, str | None]
"""A score, and why the answer could not be scored, if so."""
EXECUTING_DATA_SETS = {
    "binary_matrix",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
}
"""The data sets whose scorers run an answer as Python, by `eval` or by SymPy's `parse_expr`."""
MATH_FUNCTIONS = {"sin", "cos", "tan", "sec", "csc", "cot", "exp", "log", "ln", "sqrt", "pi", "Abs", "abs"}
MATH_FUNCTIONS |= {"asin", "acos", "atan", "arcsin", "arccos", "arctan"}
MATH_FUNCTIONS |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "arcsinh", "arccosh", "arctanh"}
ENTRY_COLUMNS = ("dataset", "dataset_seed", "options", "index")
TIMED_OUT: Result = (0.0, "timeout")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.IGNORECASE | re.DOTALL)
"""The text between <answer> and </answer>, with no further such tag inside."""
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")
"""A number such as -1,234.5. The minus of `x-1` is no sign."""


@dataclass(kw_only=True)
class Scorer(Reward):
    """1 if the data set's own scorer gives the answer full marks, else 0."""

    may_change = ("timeout", "isolation")  # A resumed run may change these.

    partial: bool = False
    """Gives the scorer's own number. Many give partial credit to any text, or to one that contains the answer."""
    timeout: float = option(5.0, above=0)
    """Seconds for one answer, after which it is wrong."""
    isolation: Literal["auto", "none"] = "auto"
    """Whether the scorers that execute an answer run in the sandbox. With none, they run unprotected."""
    _library: Worker | None = field(default=None, init=False, repr=False, compare=False)

    def setup(self, runtime: Runtime) -> None:
        self._reader = CompletionReader(runtime.tokenizer)
        self._sandbox: Sandbox | None = None
        if any(task.data.get("dataset") in EXECUTING_DATA_SETS for task in runtime.tasks):
            self._checked_sandbox()

    def close(self) -> None:
        if self._library:
            self._library.close()
            self._library = None

    def extracted_answer(self, turn: Turn) -> str | None:
        """The last tagged or boxed answer, or else the last number if the task's is one, or else the whole text."""
        text = self._reader.after_reasoning(turn)
        if text is None:
            return None
        tagged = _TAGGED.findall(text)
        if tagged:
            return str(tagged[-1]).strip() or None
        boxed = boxed_answer(text)
        if boxed or turn.truncated:
            return boxed
        numbers = _NUMBER.findall(text) if _NUMBER.fullmatch(turn.task.answer or "") else []
        if numbers:
            return str(numbers[-1]).replace(",", "")
        return text.strip() or None

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float | None]:
        """The score is None for a task that is not from reasoning-gym."""
        own_turns = [turn for turn in turns if turn.task.data.keys() >= set(ENTRY_COLUMNS)]
        jobs: dict[Turn, ScoringJob] = {}
        for turn in own_turns:
            answer = self.extracted_answer(turn)
            if answer is not None:
                data = turn.task.data
                jobs[turn] = ScoringJob(data["dataset"], data["dataset_seed"], data["options"], data["index"], answer)
        results = self._score_jobs(list(dict.fromkeys(jobs.values())))

        scores = {}
        for turn in own_turns:
            score, failure = results[jobs[turn]] if turn in jobs else (0.0, None)
            if failure:
                turn.info[f"{self.label}/failure"] = failure
                counter = "timeouts" if failure == "timeout" else "errors"
                runtime.count(f"reward/{self.label}/{counter}")
            turn.correct = score >= 1
            # The verdict is the library's, and no mere match of texts. So `exact` and `math` must not overrule it.
            turn.correct_by_answer = False
            scores[turn] = score if self.partial or math.isnan(score) else float(score >= 1)
        return [scores.get(turn) for turn in turns]

    def _score_jobs(self, jobs: Sequence[ScoringJob]) -> dict[ScoringJob, Result]:
        results: dict[ScoringJob, Result] = {}
        for_sandbox = []
        for job in jobs:
            if job.dataset not in EXECUTING_DATA_SETS:
                results[job] = self._score_in_worker(job)
            elif is_inert(job.answer):
                for_sandbox.append(job)
            else:
                results[job] = (0.0, "it is code")
        while for_sandbox:  # An answer that times out ends the process, and the others need a new one.
            results |= self._score_in_sandbox(for_sandbox)
            for_sandbox = [job for job in for_sandbox if job not in results]
        return results

    def _score_in_worker(self, job: ScoringJob) -> Result:
        if self._library is None or not self._library.alive:
            self._library = start_library()
        self._library.call("prepare", job.dataset, job.seed, job.options, job.entry, timeout=SECONDS_TO_GENERATE)
        try:
            result: Result = self._library.call("score", *job, timeout=self.timeout)
        except WorkerError as error:
            return TIMED_OUT if error.timed_out else (0.0, str(error))
        return result

    def _score_in_sandbox(self, jobs: Sequence[ScoringJob]) -> dict[ScoringJob, Result]:
        """The results of the jobs up to and including the first that ends the process."""
        library = Path(__file__).with_name("library.py").read_text(encoding="utf-8")
        done = self._checked_sandbox().run(f"{library}\nscore_jobs_from_stdin({self.timeout})", json.dumps(jobs))
        # The process prints null as it begins a job, and then [score, failure].
        lines = [json.loads(line) for line in done.stdout.splitlines()]
        results = [(float(line[0]), line[1]) for line in lines if line is not None]
        if lines and lines[-1] is None:  # A job began, and gave no result.
            results.append(TIMED_OUT)
        if not results:
            raise RlplugError(
                f"reasoning-gym does not run in the sandbox ({done.status}): {done.stderr.strip()[-300:]}"
            )
        return dict(zip(jobs, results, strict=False))

    def _checked_sandbox(self) -> "Sandbox":
        if self._sandbox is None:
            from rlplug_sandbox import Sandbox

            sandbox = Sandbox(isolation=self.isolation, timeout=600, memory_mb=4096)
            sandbox.require(self.config_key)
            self._sandbox = sandbox
        return self._sandbox


def is_inert(answer: str) -> bool:
    """Whether `answer`, run as Python, can only compute a value. Others could forge a score, and are not run."""
    text = unicodedata.normalize("NFKC", answer)  # As Python normalises names.
    if re.search(r"\.[\s\\]*[^\W\d]|for\b|lambda|:=|#", text):  # An attribute, a loop, a binding or a comment.
        return False
    # Any other word may be one of the scorer's variables, such as `entry`. Capitals are `string_insertion`'s answers.
    may_call = "(" in text
    for word in re.findall(r"(?<!\w)[^\W\d]\w*", text):
        is_letters = word.isalpha() and word.isupper() and not may_call
        if len(word) > 1 and word not in MATH_FUNCTIONS and not is_letters:
            return False
    return not (may_call and re.search("['\"]", text))  # SymPy's functions run the strings that they are given.
