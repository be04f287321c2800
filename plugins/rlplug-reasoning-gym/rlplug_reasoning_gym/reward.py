import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rlplug import Reward, RlplugError, Runtime, Turn, option
from rlplug.toolkit import CompletionReader, Worker, WorkerError, boxed_answer
from rlplug_reasoning_gym.tasks import SECONDS_TO_GENERATE, start_library

Job: TypeAlias = tuple[str, int, str, int, str]
"""The data set, its seed and its options, the item's index, and the answer."""
Result: TypeAlias = tuple[float, str | None]
EXECUTING = {
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "puzzle24", "simple_integration", "intermediate_integration", "polynomial_multiplication"),
}
"""Their scorers run an answer as Python, by `eval` or by SymPy's `parse_expr`."""
MATHEMATICS = {"sin", "cos", "tan", "sec", "csc", "cot", "exp", "log", "ln", "sqrt", "pi", "Abs", "abs"}
MATHEMATICS |= {f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a", "arc") for h in ("", "h")}
ORIGIN = ("dataset", "dataset_seed", "options", "index")
TIMED_OUT: Result = (0.0, "timeout")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.IGNORECASE | re.DOTALL)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(kw_only=True)
class Scorer(Reward):
    """1 if the data set's own scorer gives the answer full marks, else 0."""

    may_change = ("timeout", "isolation")

    partial: bool = False
    """The scorer's own number. Many pay for an answer that only contains the right one, or for any text."""
    timeout: float = option(5.0, above=0)
    """Seconds for one answer, after which it is wrong."""
    isolation: Literal["auto", "none"] = "auto"
    """Of the scorers that execute an answer. With none they run unprotected."""

    def setup(self, runtime: Runtime) -> None:
        self._reader, self._library = CompletionReader(runtime.tokenizer), None
        self._sandbox: Any = None
        if any(task.data.get("dataset") in EXECUTING for task in runtime.tasks):
            self._checked_sandbox()

    def close(self) -> None:
        if library := getattr(self, "_library", None):
            library.close()

    def extracted_answer(self, turn: Turn) -> str | None:
        """The last tagged or boxed one. Failing that, the last number if the answer is one, or else the whole text."""
        if (text := self._reader.after_reasoning(turn)) is None:
            return None
        if tagged := _TAGGED.findall(text):
            return str(tagged[-1]).strip() or None
        if (boxed := boxed_answer(text)) or turn.truncated:
            return boxed
        if _NUMBER.fullmatch(turn.task.answer or "") and (numbers := _NUMBER.findall(text)):
            return str(numbers[-1]).replace(",", "")
        return text.strip() or None

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float | None]:
        own = [turn for turn in turns if all(key in turn.task.data for key in ORIGIN)]
        answers = {turn: answer for turn in own if (answer := self.extracted_answer(turn)) is not None}
        jobs: dict[Turn, Any] = {turn: (*(turn.task.data[key] for key in ORIGIN), x) for turn, x in answers.items()}
        results, scores = self.results(list(dict.fromkeys(jobs.values()))), {}
        for turn in own:
            score, trouble = results[jobs[turn]] if turn in jobs else (0.0, None)
            if trouble:
                turn.info[f"{self.label}/failure"] = trouble
                runtime.count(f"reward/{self.label}/{'timeouts' if trouble == 'timeout' else 'errors'}")
            turn.correct, turn.correct_by_answer = score >= 1, False
            scores[turn] = score if self.partial or math.isnan(score) else float(score >= 1)
        return [scores.get(turn) for turn in turns]

    def results(self, jobs: Sequence[Job]) -> dict[Job, Result]:
        results = {job: self._in_the_worker(job) for job in jobs if job[0] not in EXECUTING}
        results |= {job: (0.0, "it is code") for job in jobs if job not in results and not is_inert(job[-1])}
        while left := [job for job in jobs if job not in results]:
            results |= self._in_the_sandbox(left)
        return results

    def _in_the_worker(self, job: Job) -> Result:
        library: Worker = self._library if self._library and self._library.alive else start_library()
        self._library = library  # type: ignore[assignment]
        library.call("prepare", *job[:-1], timeout=SECONDS_TO_GENERATE)
        try:
            result: Result = library.call("score", *job, timeout=self.timeout)
        except WorkerError as error:
            return TIMED_OUT if error.timed_out else (0.0, str(error))
        return result

    def _in_the_sandbox(self, jobs: Sequence[Job]) -> dict[Job, Result]:
        """Up to the first answer that ends the process."""
        program = f"{Path(__file__).with_name('library.py').read_text(encoding='utf-8')}\nscore_in_turn({self.timeout})"
        done = self._checked_sandbox().run(program, json.dumps(jobs))
        lines = [json.loads(line) for line in done.stdout.splitlines()]
        results = [(float(line[0]), line[1]) for line in lines if line is not None]
        if lines and lines[-1] is None:
            results.append(TIMED_OUT)
        if not results:
            raise RlplugError(
                f"reasoning-gym does not run in the sandbox ({done.status}): {done.stderr.strip()[-300:]}"
            )
        return dict(zip(jobs, results, strict=False))

    def _checked_sandbox(self) -> Any:
        if self._sandbox is None:
            from rlplug_sandbox import Sandbox

            (sandbox := Sandbox(isolation=self.isolation, timeout=600, memory_mb=4096)).require(self.config_key)
            self._sandbox = sandbox
        return self._sandbox


def is_inert(answer: str) -> bool:
    """Whether, as Python, it can only compute a value. Code in its scorer's process could forge a score."""
    text = unicodedata.normalize("NFKC", answer)  # As Python reads names.
    if re.search(r"\.[\s\\]*[^\W\d]|for\b|lambda|:=|#", text):
        return False
    names = re.findall(r"[^\W\d]\w*", text)
    calls_only_mathematics = not re.search("['\"]", text) and all(len(x) == 1 or x in MATHEMATICS for x in names)
    return "(" not in text or calls_only_mathematics
