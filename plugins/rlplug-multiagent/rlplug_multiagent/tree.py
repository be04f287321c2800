"""`generator=tree`: samples each task's group as a tree, with one level for each role."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rlplug import Config, Generator, Group, Message, Request, RlplugError, Runtime, Stop, Task, Tokenizer, Turn
from rlplug.toolkit import CompletionReader
from rlplug_multiagent.prompts import role_prompt
from rlplug_multiagent.roles import REASONER_AND_ACTOR, Role, ordered_roles, read_roles

logger = logging.getLogger("rlplug.multiagent")
STAND_IN = "\a"
"""Stands for an output that is not yet sampled. A prompt may repeat an output, and this character is easy to count."""


@dataclass
class Tree(Generator):
    """Roles that speak in turn. Each samples its fan-out of completions for every completion of the one before.

    Each role's user message is `Problem:` with the task's question, and then `Context:` with the earlier outputs. A
    task's own system message follows the role's. A task is dropped before the run if the earlier outputs, at their
    longest, could make a role's prompt too long. A turn's reward is the mean return of the scored episodes through it.
    """

    free_text = ("roles",)  # `${...}` in this option is plain text, and is not interpolated.

    roles: Path | list[Any] = field(default_factory=lambda: list(REASONER_AND_ACTOR))
    """A YAML file, or the list itself."""
    fanouts: list[int] | None = None
    """One for each role, with `group_size` as their product. By default [group_size, 1, ...]: independent episodes."""
    policy: Literal["shared", "per_role"] = "shared"
    """Whether the roles share one set of weights, or each trains its own."""

    def __post_init__(self) -> None:
        if isinstance(self.roles, Path | str):
            self.roles = read_roles(Path(self.roles))  # So the run's config holds the roles, not a path to them.
        self._order = ordered_roles(self.roles)

    @property
    def order(self) -> list[Role]:
        """The roles, in the order in which they speak."""
        return self._order

    @property
    def widths(self) -> list[int]:
        """Each role's fan-out."""
        if self.fanouts is not None:
            return self.fanouts
        return [self.group_size] + [1] * (len(self.order) - 1)

    @property
    def branches(self) -> bool:
        """Whether episodes share turns."""
        return any(width > 1 for width in self.widths[1:])

    def check(self, config: Config) -> None:
        widths = self.widths
        if len(widths) != len(self.order) or min(widths) < 1 or math.prod(widths) != self.group_size:
            names = ", ".join(role.role for role in self.order)
            raise RlplugError(
                f"generator.fanouts is {widths}. It needs a positive number for each role ({names}), "
                f"with generator.group_size ({self.group_size}) as their product."
            )

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        """The longest prompt of any role, if every earlier output has `max_new_tokens`.

        A task that is too long is then dropped before the run, so that no role can avoid a task by being wordy.
        """
        earlier: list[Turn] = []
        lengths = []
        for role in self.order:
            prompt = role_prompt(role.prompt, task, earlier)
            outputs = sum(str(message["content"]).count(STAND_IN) for message in prompt)
            lengths.append(len(tokenizer.encode(prompt, **template_options)) + outputs * self.max_new_tokens)
            earlier.append(Request(task, [], role=role.role).reply(ids=[], logprobs=[], text=STAND_IN, stop=Stop.END))
        return max(lengths)

    def policies(self) -> list[str]:
        return [role.role for role in self.order] if self.policy == "per_role" else super().policies()

    def variant(self, episodes: int, temperature: float) -> Generator:
        """The copy of this generator for evaluation, which always samples independent episodes."""
        return replace(self, group_size=episodes, temperature=temperature, fanouts=None)

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        """Grows all the trees one level at a time, with one call to the sampler for each role."""
        groups = [Group(task, []) for task in tasks]
        reader = CompletionReader(runtime.tokenizer)
        with_answer = [role for role in self.order if role.with_answer]
        graded_role = with_answer[-1] if with_answer else self.order[-1]

        leaves: list[tuple[Group, Turn | None]] = [(group, None) for group in groups]
        for role, width in zip(self.order, self.widths, strict=True):
            pending = []
            for group, leaf in leaves:
                pending.append((group, self._request(role, role is graded_role, group.task, leaf, runtime)))
            owners = []
            requests = []
            for group, request in self._drop_overlong(pending, runtime):
                owners += [group] * width
                requests += [request] * width

            leaves = []
            for group, turn in zip(owners, runtime.sample(requests), strict=True):
                turn.info["preceded_by"] = role_prompt(role.prompt, turn.task, turn.path()[:-1])  # For the viewer.
                if turn.graded:
                    turn.info["prompt"] = _prompt_for_a_judge(role, turn, reader)
                group.turns.append(turn)
                leaves.append((group, turn))
        return groups

    def _request(self, role: Role, graded: bool, task: Task, parent: Turn | None, runtime: Runtime) -> Request:
        path = parent.path() if parent else []
        # Quoted, so that a special token which a role spells out reaches the next role as text.
        earlier = [replace(turn, text=runtime.quote(turn.text)) for turn in path]
        prompt_ids = runtime.encode(role_prompt(role.prompt, task, earlier), task)
        policy = role.role if self.policy == "per_role" else self.policies()[0]
        return Request(task, prompt_ids, self.sampling, parent=parent, role=role.role, policy=policy, graded=graded)

    def _drop_overlong(self, pending: list[tuple[Group, Request]], runtime: Runtime) -> list[tuple[Group, Request]]:
        """Empties each group in which a prompt is too long for the model, so that the core drops and counts it.

        Despite `prompt_length` that can happen, if an output takes more tokens when it is tokenised again.
        """
        if runtime.tokenizer is None or not runtime.tokenizer.context_length:
            return pending
        limit = runtime.tokenizer.context_length - self.max_new_tokens
        overlong = {group: request.role for group, request in pending if len(request.prompt_ids) > limit}
        for group, role in overlong.items():
            logger.warning("Task %s is dropped: the prompt of %s is over %d tokens.", group.task.id, role, limit)
            group.turns.clear()
        return [(group, request) for group, request in pending if group not in overlong]


def _prompt_for_a_judge(role: Role, turn: Turn, reader: CompletionReader) -> list[Message]:
    """The turn's prompt without the earlier roles' reasoning, which no judge reads."""
    earlier = [replace(step, text=reader.after_reasoning(step) or "") for step in turn.path()[:-1]]
    return role_prompt(role.prompt, turn.task, earlier)
