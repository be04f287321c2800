"""`generator=self_play`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlplug import Config, Generator, Group, Prompt, Request, RlplugError, Runtime, Task, Tokenizer, Turn, option
from rlplug.toolkit import CompletionReader, images_in
from rlplug_methods.batching import sample_into
from rlplug_methods.majority import EVALUATION_FIX, exact_reward, largest_agreement


@dataclass
class SelfPlay(Generator):
    """One policy proposes problems like the task, and then solves them. It needs no gold answers.

    A solution gets 1 if it gives the majority's answer. With p the share of its solutions that do, a problem gets
    1 - |2p - 1|, which is highest for those that the solver is unsure of.

    The solver sees the task's images, since a problem that was proposed beside them can only be about those.

    A group is a forest: `group_size` problems, each the parent of its `solutions`.

    Nothing checks that a problem is well posed, so watch the evaluation, which grades solutions to the real tasks.
    """

    gives_rewards = True
    free_text = (*Generator.free_text, "proposer", "solver")  # `${...}` in these options is not interpolated.

    solutions: int = option(4, at_least=2)
    """How often each problem is solved."""
    proposer: str = "Here is a problem:\n\n{}\n\nWrite a new problem of the same kind. Write nothing else."
    """The proposer's prompt. The task's question replaces `{}`."""
    solver: str = "{}\n\nPut your final answer in \\boxed{}."
    """The solver's prompt. The proposed problem replaces the first `{}`."""
    _proposes: bool = field(default=True, init=False, repr=False)

    def check(self, config: Config) -> None:
        for name, template in (("proposer", self.proposer), ("solver", self.solver)):
            if "{}" not in template.replace("\\boxed{}", ""):
                raise RlplugError(f"{self.config_key}.{name} needs {{}} where the problem goes.")

    def setup(self, runtime: Runtime) -> None:
        self._exact = exact_reward(runtime)
        self._reader = CompletionReader(runtime.tokenizer)

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        if runtime.evaluating and tasks and not any(runtime.rewards_of(task) for task in tasks):
            raise RlplugError(f"No reward grades the tasks, so self-play cannot be evaluated. {EVALUATION_FIX}")
        groups = [Group(task, []) for task in tasks]
        sample_into(groups, [[self._opening(task, runtime)] * self.group_size for task in tasks], runtime)
        if self._proposes:
            sample_into(groups, [self._solver_requests(group.turns, runtime) for group in groups], runtime)
            for group in groups:
                self._reward(group)
        return groups

    def variant(self, episodes: int, temperature: float) -> Generator:
        """Evaluation proposes nothing. It has the tasks themselves solved, and the run's rewards grade that."""
        variant = copy.copy(self)
        variant.group_size = episodes
        variant.temperature = temperature
        variant._proposes = False
        return variant

    @property
    def reserved_tokens(self) -> int:
        return 2 * self.max_new_tokens  # A problem and its solution.

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        prompts = [task.prompt, _asking(task, self.proposer, _question(task)), self._solver_prompt(task, "")]
        return max(len(tokenizer.encode(prompt, **template_options)) for prompt in prompts)

    def _opening(self, task: Task, runtime: Runtime) -> Request:
        if not self._proposes:
            return Request(task, runtime.encode(task.prompt, task), self.sampling, role="solver")
        prompt_ids = runtime.encode(_asking(task, self.proposer, _question(task)), task)
        return Request(task, prompt_ids, self.sampling, role="proposer", graded=False)

    def _solver_requests(self, proposals: Sequence[Turn], runtime: Runtime) -> list[Request]:
        requests = []
        for proposal in proposals:
            problem = (self._reader.after_reasoning(proposal) or "").strip()
            if problem:
                task = proposal.task
                prompt_ids = runtime.encode(self._solver_prompt(task, runtime.quote(problem)), task)
                request = Request(task, prompt_ids, self.sampling, parent=proposal, role="solver", graded=False)
                requests += [request] * self.solutions
        return requests

    def _solver_prompt(self, task: Task, problem: str) -> Prompt:
        images = "".join(map(str, images_in(_question(task))))
        return _asking(task, self.solver, images + problem)

    def _reward(self, group: Group) -> None:
        for proposal in group.turns[: self.group_size]:
            solutions = [turn for turn in group.turns if turn.parent is proposal]
            majority = largest_agreement(solutions, self._exact)
            for solution in solutions:
                solution.rewards["solver"] = float(solution in majority)
            share = len(majority) / self.solutions
            proposal.rewards["proposer"] = 1 - abs(2 * share - 1)


def _question(task: Task) -> str:
    """What the task's row asks, without the run's template."""
    prompt = task.question or task.prompt
    if isinstance(prompt, str):
        return prompt
    return next((message["content"] for message in reversed(prompt) if message["role"] == "user"), "")


def _asking(task: Task, template: str, problem: str) -> Prompt:
    """The template with the problem in it: as a user's message if the task is a chat, and else as text."""
    # The first `{}` that is not the box of an instruction.
    start = template.replace("\\boxed{}", "\\boxed[]").index("{}")
    text = template[:start] + problem + template[start + len("{}") :]
    if isinstance(task.prompt, str):
        return text
    return [{"role": "user", "content": text}]
