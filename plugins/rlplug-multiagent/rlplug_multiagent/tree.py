import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from rlplug import Config, Generator, Group, Request, RlplugError, Runtime, Stop, Task, Tokenizer, Turn
from rlplug_multiagent.prompts import role_prompt
from rlplug_multiagent.roles import REASONER_AND_ACTOR, Role, in_order, read_roles

logger = logging.getLogger("rlplug.multiagent")
STAND_IN = "\a"


@dataclass
class Tree(Generator):
    """Roles that speak in turn. Each samples its fan-out of completions to every completion of the one before."""

    roles: Path | list[Any] = field(default_factory=lambda: list(REASONER_AND_ACTOR))
    """A YAML file, or the list itself."""
    fanouts: list[int] | None = None
    """One for each role, with `group_size` as their product. By default [group_size, 1, ...]: independent episodes."""
    policy: Literal["shared", "per_role"] = "shared"

    def __post_init__(self) -> None:
        if isinstance(self.roles, Path | str):
            self.roles = read_roles(Path(self.roles))  # So the run's config holds the roles, not a path to them.
        self._order = in_order(self.roles)

    @property
    def order(self) -> list[Role]:
        return self._order

    @property
    def widths(self) -> list[int]:
        return [self.group_size] + [1] * (len(self.order) - 1) if self.fanouts is None else self.fanouts

    def check(self, config: Config) -> None:
        widths, names = self.widths, ", ".join(role.role for role in self.order)
        if len(widths) != len(self.order) or min(widths) < 1 or math.prod(widths) != self.group_size:
            raise RlplugError(
                f"generator.fanouts is {widths}. It needs a positive number for each role ({names}), "
                f"with generator.group_size ({self.group_size}) as their product."
            )

    def prompt_length(self, task: Task, tokenizer: Tokenizer, **template_options: Any) -> int:
        """With the earlier outputs at their longest, so that a wordy role cannot rid itself of a task."""
        said: list[Turn] = []
        lengths = []
        for role in self.order:
            prompt = role_prompt(role.prompt, task, said)
            outputs = sum(str(message["content"]).count(STAND_IN) for message in prompt)
            lengths.append(len(tokenizer.encode(prompt, **template_options)) + outputs * self.max_new_tokens)
            said.append(Request(task, [], role=role.role).reply([], [], STAND_IN, Stop.END))
        return max(lengths)

    def policies(self) -> list[str]:
        return [role.role for role in self.order] if self.policy == "per_role" else super().policies()

    def variant(self, episodes: int, temperature: float) -> Generator:
        return replace(self, group_size=episodes, temperature=temperature, fanouts=None)

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        groups = [Group(task, []) for task in tasks]
        answering = next((role for role in reversed(self.order) if role.with_answer), self.order[-1])
        tips: list[tuple[Group, Turn | None]] = [(group, None) for group in groups]
        for role, width in zip(self.order, self.widths, strict=True):
            asked = [(group, self._request(role, role is answering, group.task, tip, runtime)) for group, tip in tips]
            asked = [pair for pair in self._fitting(asked, runtime) for _ in range(width)]
            tips = []
            for (group, _), turn in zip(asked, runtime.sample([request for _, request in asked]), strict=True):
                group.turns.append(turn)
                tips.append((group, turn))
        return groups

    def _request(self, role: Role, graded: bool, task: Task, parent: Turn | None, runtime: Runtime) -> Request:
        earlier = [replace(turn, text=runtime.quote(turn.text)) for turn in (parent.path() if parent else [])]
        ids = runtime.encode(role_prompt(role.prompt, task, earlier))
        policy = role.role if self.policy == "per_role" else self.policies()[0]
        return Request(task, ids, self.sampling, parent, role.role, policy, graded)

    def _fitting(self, asked: list[tuple[Group, Request]], runtime: Runtime) -> list[tuple[Group, Request]]:
        """Empties the groups in which a prompt outgrows the model, so that the core drops and counts them.

        `prompt_length` leaves this to outputs that take more tokens when they are read than they were sampled in.
        """
        room = ((runtime.tokenizer and runtime.tokenizer.context_length) or math.inf) - self.max_new_tokens
        overlong = {group: request.role for group, request in asked if len(request.prompt_ids) > room}
        for group, role in overlong.items():
            logger.warning("Task %s is dropped: the prompt of %s is over %d tokens.", group.task.id, role, room)
            group.turns.clear()
        return [(group, request) for group, request in asked if group not in overlong]
