"""The data that flows through a training step. Read this file first.

A `Task` is one row of the data set. A generator turns it into `Request`s, and the sampler answers each request with a
`Turn`, which is one completion. All the turns of one task form a `Group`. The step then fills in each turn's reward and
advantages, and the loss sees a micro-batch of turns as padded arrays, in `LossInputs`.

Turns and groups compare by identity, so they serve as dictionary keys.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

import numpy as np
from numpy.typing import NDArray

from rlplug.interfaces.errors import RlplugError

Array: TypeAlias = Any
"""A torch tensor or an MLX array, whichever the back end uses."""
Floats: TypeAlias = NDArray[np.floating[Any]]
"""A NumPy array of floats."""
PerTurn: TypeAlias = Mapping["Turn", float | Floats]
"""For each turn, one number, or an array with a number for each token of its completion."""

DEFAULT_POLICY = "default"
FULL_MARKS = 1.0
"""The score that counts as correct where no reward says whether the answer is right."""


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """One call of a tool, in an assistant's message."""

    id: NotRequired[str]
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict):
    """One message of a conversation, as transformers' chat templates take it. Every layout of data is read into this.

    An optional key is absent where it has no value, and is never None.
    """

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    """Empty in a message that only calls tools."""
    reasoning_content: NotRequired[str]
    """What the assistant thought before it wrote `content` or called a tool."""
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    """In a tool's result, the `id` of the call."""
    name: NotRequired[str]
    """The name of the tool that gave a result, or of the speaker."""
    loss: NotRequired[bool]
    """False in an assistant's message that is only context, and is not trained on."""


Prompt: TypeAlias = str | list[Message]
"""Text that is tokenised as it is, or chat messages that go through the model's chat template."""


@dataclass(frozen=True)
class Task:
    """One row of a data set: a prompt, and whatever rewards need to grade its completions."""

    id: str
    """Unique within its data set."""
    prompt: Prompt
    answer: str | None = None
    """The gold answer."""
    data: dict[str, Any] = field(default_factory=dict)
    """The row's other columns."""
    alternatives: list[str] = field(default_factory=list)
    """Other answers that also count as right."""
    completions: list[Prompt] = field(default_factory=list)
    """The data set's own completions: one for SFT, or the chosen and then the rejected one for DPO."""
    source: str | None = None
    """In a mixture, the name of the data set that the task is from. Metrics are also logged for each source."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The tools that the prompt offers, each as `{"type": "function", "function": SCHEMA}`. Empty means none."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template. They take precedence over `task.chat_template_kwargs`."""
    question: Prompt | None = field(default=None, compare=False)
    """What the row itself asks, if `prompt` adds a template or a system prompt. It decides the held-out split."""

    def answers(self) -> list[str]:
        """All the answers that count as right. Empty if the task has no gold answer."""
        if self.answer is None:
            return []
        return [self.answer, *self.alternatives]

    def template_options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords with which to encode this task: the run's `defaults`, and then the task's own and its tools."""
        options = {**defaults, **self.chat_template_kwargs}
        if self.tools:
            options["tools"] = self.tools
        return options


class Stop(StrEnum):
    """Why a completion ended."""

    END = "end"
    """The model sampled an end-of-sequence token, or the environment terminated the episode."""
    STRING = "string"
    """The text reached one of the stop strings."""
    LENGTH = "length"
    """The completion reached `max_new_tokens`."""
    FAILED = "failed"
    """The sampler gave no completion. The core drops the whole group."""


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of one request."""

    max_new_tokens: int = 256
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps all tokens."""
    stop: tuple[str, ...] = ()
    """Strings that end the completion."""
    processors: tuple[str, ...] = ()
    """The logits processors, each by its `Processor.signature`, in the order in which they apply."""
    top_logprobs: int = 0
    """How many of the likeliest tokens the sampler reports at each position. `Needs.sampler_top_k` sets it."""

    @property
    def logprob_temperature(self) -> float:
        """The temperature at which log-probs are computed: the sampling temperature, or 1 for greedy decoding."""
        return self.temperature or 1.0


@dataclass(eq=False)
class Request:
    """A prompt to sample one completion for."""

    task: Task
    prompt_ids: list[int]
    """The whole context of the completion, earlier turns included."""
    sampling: Sampling = Sampling()
    parent: Turn | None = field(default=None, repr=False)
    """The turn that this one continues, as in a dialogue."""
    role: str = "assistant"
    """Who speaks, in a method with several agents."""
    policy: str = DEFAULT_POLICY
    """The name of the policy that samples the completion and trains on it."""
    graded: bool = True
    """Whether the run's rewards score this turn. The generator decides, as when only a final answer counts."""
    context: Any = None
    """Further input for a custom model, such as a memory's state or an environment's observations."""
    seed: int = 0
    """Set by `runtime.sample`. A sampler derives all the randomness of this completion from it."""
    stem_length: int = 0
    """Set by `Turn.continuation`: how many of the completion's first tokens, its *stem*, come from an earlier turn.

    A sampler finds the stem at the end of `prompt_ids`. In the finished turn, it is the start of `ids`.
    """
    stem_states: tuple[int, ...] = ()
    """With a stem, the `Turn.processor_states` of its last token, from which the logits processors go on."""

    @property
    def sampling_after_stem(self) -> Sampling:
        """For a sampler: `sampling`, with the tokens that the stem leaves of `max_new_tokens`."""
        if not self.stem_length:
            return self.sampling
        return replace(self.sampling, max_new_tokens=self.sampling.max_new_tokens - self.stem_length)

    def reply(self, ids: list[int], logprobs: Sequence[float] | Floats, text: str, stop: Stop) -> Turn:
        """Builds the turn that answers this request with a sampled completion."""
        request_fields = {each.name: getattr(self, each.name) for each in fields(Request)}
        return Turn(**request_fields, ids=ids, sampler_logprobs=np.asarray(logprobs, np.float32), text=text, stop=stop)

    def given(self, ids: list[int], text: str) -> Turn:
        """Builds a turn from a completion that was not sampled, as in SFT. No reward scores it."""
        turn = self.reply(ids, [], text, Stop.END)
        turn.sampling = replace(self.sampling, processors=())  # They never constrained this text.
        turn.sampled = False
        turn.graded = False
        return turn


@dataclass(eq=False, kw_only=True)
class Turn(Request):
    """One completion, with its request and all that the step computes for it.

    Each array has one entry for each token in `ids`. All log-probs are over the full vocabulary, after the turn's
    logits processors and its temperature (1 if greedy), and before top-p and top-k.
    """

    # Set when the turn is generated.
    ids: list[int]
    """The completion's token ids exactly as they were sampled, with the end-of-sequence token."""
    sampler_logprobs: Floats
    """The log-probs that the sampler reported."""
    text: str
    """The decoded completion, which rewards read."""
    stop: Stop
    sampler_top_ids: NDArray[np.int64] | None = None
    """[tokens, k]: the sampler's likeliest tokens in order, if a component needs them. They are not logged."""
    sampler_top_logprobs: Floats | None = None
    """[tokens, k]: their log-probs, which are normalised over the whole vocabulary."""
    processor_states: NDArray[np.int64] | None = None
    """[tokens, processors]: the state of each logits processor when the token was drawn, if the turn has any."""
    sampled: bool = True
    """False for a completion from the data set. Its `sampler_logprobs` are empty."""
    version: int | None = None
    """How many updates the policy had taken when the turn was sampled. -1 marks a turn from another run.

    `runtime.sample` stamps it. A turn that a generator builds itself has None until `runtime.rollout` stamps it.
    One that a selector builds outside any rollout gets 0, so it counts as old once the policy has been updated.
    """
    versions: NDArray[np.int64] | None = None
    """The version that sampled each token, if the weights changed in mid-completion. `version` is then the oldest."""
    episode: int | None = None
    """For an episode with several roots or branches: the number that all its turns share. See `Group.episodes`."""
    info: dict[str, Any] = field(default_factory=dict)
    """Any component's notes on the turn. They are written to the rollout file."""
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    """Any component's NumPy arrays, of any shape. They are not logged, but a checkpoint that holds the turn has them.
    """

    # A reward may set these, to say more than its score does.
    correct: bool | None = None
    """Whether the answer is right. pass@k counts this, unless `eval.pass_reward` is set."""
    correct_by_answer: bool = False
    """Whether `correct` only compares the answer with the gold one, so that another such reward may still accept it."""
    reward_failed: bool = False
    """The reward applies but could not score, as when the task has no tests. The turn's episodes are then unscored.

    Set it only for a cause that no completion can bring about.
    """
    at_fault: bool = False
    """The completion itself kept the reward from scoring, as with an endless loop. Set it in place of `reward_failed`.

    The episode gets 0 or its group's lowest return, whichever is lower, so that it never outranks a wrong answer.
    A score of NaN says the same.
    """

    # Set by the core once the rewards have run.
    rewards: dict[str, float | Floats | None] = field(default_factory=dict)
    """Each reward's unweighted score by name: a number, an array, or None. A generator may add scores of its own."""
    reward: float | None = None
    """The weighted total of `rewards`, after any shaping. None if no reward applies, or one failed."""
    token_rewards: Floats | None = None
    """`reward` by token. A score for the whole turn falls on the last token."""
    unshaped_reward: float | None = None
    """In training, the total before `shaping` changed it."""

    # Set by the training step.
    old_logprobs: Floats | None = None
    """The denominator of the importance ratio: the trainer's log-probs before the step's first update."""
    ref_logprobs: Floats | None = None
    """The reference model's log-probs, if a component needs them."""
    entropy: Floats | None = None
    """The policy's entropy before the step's first update, if a component needs it."""
    lag: int = 0
    """In asynchronous training, the updates between the turn's oldest token and the first step that trains on it."""
    advantages: Floats | None = None
    """One for each token."""
    weight: float = 1.0
    """Multiplies the turn's loss. At 0 the turn is also left out of the loss's denominator."""

    @property
    def truncated(self) -> bool:
        """Whether the completion was cut off at `max_new_tokens`."""
        return self.stop is Stop.LENGTH

    def token_versions(self) -> NDArray[np.int64]:
        """For each token, how many updates the policy had taken when it was sampled."""
        if self.versions is not None:
            return self.versions
        return np.full(len(self.ids), self.version or 0, np.int64)

    def path(self) -> list[Turn]:
        """This turn's ancestors, starting at the root, and then the turn itself."""
        turns = []
        turn: Turn | None = self
        while turn is not None:
            turns.append(turn)
            turn = turn.parent
        return turns[::-1]

    def continuation(self, keep: int | None = None, max_new_tokens: int | None = None) -> Request:
        """A request that keeps this completion's first `keep` tokens, by default all, and samples the rest anew.

        Its turn is a whole completion to the same prompt: a sibling of this one, and not its child. `max_new_tokens`
        limits that whole completion. By default, the limit is this turn's.
        """
        if not self.sampled:
            raise RlplugError(f"A given completion of task {self.task.id} cannot be continued. Put it in the prompt.")
        keep = len(self.ids) if keep is None else int(keep)
        limit = self.sampling.max_new_tokens if max_new_tokens is None else max_new_tokens
        most = len(self.ids) if self.truncated else len(self.ids) - 1  # Nothing follows the token that ended it.
        if not 0 <= keep <= most:
            raise RlplugError(f"A completion of task {self.task.id} can go on after 0 to {most} tokens, not {keep}.")
        if keep >= limit:
            raise RlplugError(f"To go on after {keep} tokens, give continuation() a max_new_tokens above that.")
        request_fields = {each.name: getattr(self, each.name) for each in fields(Request)}
        request_fields["prompt_ids"] = self.prompt_ids + self.ids[:keep]
        request_fields["sampling"] = replace(self.sampling, max_new_tokens=limit)
        request_fields["stem_length"] = keep
        request_fields["stem_states"] = ()
        if keep and self.processor_states is not None:
            request_fields["stem_states"] = tuple(self.processor_states[keep - 1].tolist())
        return Continuation(**request_fields, source=self)

    def details(self) -> dict[str, NDArray[Any]]:
        """The sampler's optional arrays that this turn has, by their fields' names. Each has a row for each token."""
        names = ("sampler_top_ids", "sampler_top_logprobs", "processor_states")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


@dataclass(eq=False, kw_only=True)
class Continuation(Request):
    """What `Turn.continuation` returns. `training/continuations.py` joins its stem and the newly sampled tokens."""

    source: Turn = field(repr=False)
    """The turn that the stem is from."""


@dataclass(eq=False)
class Group:
    """All the turns that one rollout generated for one task.

    In GRPO these are `group_size` independent completions, and each is an episode of one turn. In general the turns
    form a forest through `Turn.parent`, and an episode is a path from a root to a leaf.
    """

    task: Task
    turns: list[Turn]
    """Parents come before their children."""
    greedy: Group | None = None
    """One greedily decoded episode, if a component needs it as a baseline. It is rewarded, and never trained on."""

    def episodes(self) -> list[list[Turn]]:
        """The turns of each episode: the path to each leaf, or those that share a `Turn.episode` if all have one."""
        if all(turn.episode is not None for turn in self.turns):
            by_number = defaultdict(list)
            for turn in self.turns:
                by_number[turn.episode].append(turn)
            return list(by_number.values())
        parents = {turn.parent for turn in self.turns}
        return [turn.path() for turn in self.turns if turn not in parents]

    def previous(self) -> dict[Turn, Turn | None]:
        """Maps each turn to the one before it in its episode. That is its parent, unless `Turn.episode` is set."""
        previous: dict[Turn, Turn | None] = {}
        for episode in self.episodes():
            before = None
            for turn in episode:
                previous[turn] = before
                before = turn
        return previous

    def returns(self, name: str | None = None) -> Floats:
        """Each episode's sum of the total reward, or of the reward called `name`. NaN marks an unscored episode."""
        returns = []
        for episode in self.episodes():
            scores = [turn.reward if name is None else turn.rewards.get(name) for turn in episode]
            sums = [np.sum(score) for score in scores if score is not None]
            failed = any(turn.reward_failed for turn in episode)
            returns.append(np.nan if failed or not sums else sum(sums))
        return np.array(returns, np.float64)

    def passed(self, pass_reward: float | None = None, without: Mapping[str, float] | None = None) -> list[bool]:
        """Whether each episode counts as correct: its return reaches `pass_reward`, and no turn of it is at fault.

        Without `pass_reward`, the episode's last `Turn.correct` decides, or else a return of 1. `without` maps the
        names of rewards that do not count towards the return, such as a format reward, to their weights.
        """
        excluded: float | Floats = 0.0
        if without:
            for name, weight in without.items():
                excluded = excluded + weight * np.nan_to_num(self.returns(name))
        threshold = FULL_MARKS if pass_reward is None else pass_reward
        reached = self.returns() - excluded >= threshold - 1e-6

        passed = []
        for episode, has_reached in zip(self.episodes(), reached, strict=True):
            verdicts = [turn.correct for turn in episode if turn.correct is not None]
            if pass_reward is None and verdicts:
                passed.append(bool(verdicts[-1]))
            else:
                passed.append(bool(has_reached) and not any(turn.at_fault for turn in episode))
        return passed

    def credit(self, values: Sequence[float] | Floats) -> dict[Turn, float]:
        """Turns a value for each episode, such as its advantage, into a value for each turn.

        A turn gets the mean over the scored episodes that contain it, or 0 if there is none.
        """
        values_of_turn = defaultdict(list)
        for episode, value, episode_return in zip(self.episodes(), values, self.returns(), strict=True):
            if not np.isnan(episode_return):
                for turn in episode:
                    values_of_turn[turn].append(value)

        credit = {}
        for turn in self.turns:
            credit[turn] = float(np.mean(values_of_turn[turn])) if turn in values_of_turn else 0.0
        return credit


def turns_of(groups: Iterable[Group]) -> list[Turn]:
    """All the groups' turns, in order."""
    return [turn for group in groups for turn in group.turns]


@dataclass(frozen=True)
class LossInputs:
    """What `Loss.compute` gets: one micro-batch as float32 arrays of shape [turns, tokens], zero at padding.

    Only completion tokens are here, and no prompt tokens. Only `logprobs`, `entropy` and `outputs` carry gradients.
    """

    logprobs: Array
    """Under the policy's current weights."""
    old_logprobs: Array
    """Under its weights before the step's first update. The importance ratio is `exp(logprobs - old_logprobs)`."""
    sampler_logprobs: Array
    """As the sampler reported them. A turn that was not sampled has its `old_logprobs` here."""
    ref_logprobs: Array
    """Under the reference model. None unless a component needs them."""
    entropy: Array
    """Of the policy's current next-token distribution, in nats."""
    advantages: Array
    mask: Array
    """1 at a token, and 0 at padding."""
    lengths: Array
    """[turns, 1]: the number of tokens in each completion."""
    constants: dict[str, Array] = field(default_factory=dict)
    """`Prepared.constants`, padded. A constant with a vector for each token has a third axis."""
    outputs: dict[str, Array] = field(default_factory=dict)
    """The further model outputs that `Prepared.queries` ask for, by name."""
    same_group: Array = None
    """Under `Loss.whole_groups`, [turns, turns]: 1 where two turns belong to the same group, and else 0."""


@dataclass(frozen=True)
class LossOutput:
    """What `Loss.compute` returns. The core masks, weights and sums the terms."""

    terms: Array
    """The loss of each token, [turns, tokens]. The shape [turns, 1] gives all of a turn's tokens the same term."""
    metrics: dict[str, Array] = field(default_factory=dict)
    """Arrays shaped like `terms`. Each is logged as its mean over tokens."""
    regularizer: Array = 0.0
    """Added to `terms`, but not multiplied by the `loss.mismatch` weight. For terms that are not a policy gradient."""


@dataclass(frozen=True)
class Prepared:
    """What `Loss.prepare` returns: values that it computed from a whole mini-batch, without gradients."""

    constants: dict[str, PerTurn] = field(default_factory=dict)
    """These reach `Loss.compute` as `LossInputs.constants`."""
    weights: PerTurn | None = None
    """The factor on each token's term, in place of that from `loss.aggregation`. KL and entropy terms keep theirs."""
    queries: Mapping[Turn, Any] | None = None
    """To get further model outputs in `LossInputs.outputs`: a `Query` for each turn whose weight is not 0."""


@dataclass(frozen=True)
class Needs:
    """What a component requires of the run. The core loads and computes only what some component needs."""

    old_logprobs: bool = False
    """`Turn.old_logprobs`, before advantages are estimated. A loss gets them without asking."""
    ref_logprobs: bool = False
    """A reference model, and `Turn.ref_logprobs`."""
    entropy: bool = False
    """`Turn.entropy`, before advantages are estimated. A loss gets the current entropy without asking."""
    greedy: bool = False
    """`Group.greedy`."""
    answers: bool = False
    """Tasks with gold answers."""
    group_size: int = 1
    """The smallest `generator.group_size` that the component works with."""
    backend: str | None = None
    """The only framework that it runs on, such as "torch"."""
    tied_groups: bool = False
    """Groups whose episodes all have the same return. The component learns from them, so a selector must keep them."""
    critics: int = 0
    """How many critics it will get from `runtime.critic`, so that `Model.plan_memory` leaves room for them."""
    sampler_top_k: int = 0
    """At least so many columns in `Turn.sampler_top_ids` and `Turn.sampler_top_logprobs`, for turns that train.

    Rollout files do not hold them, so `generator=replay` is refused. A vLLM server needs `--max-logprobs` of at least
    this.
    """
    frozen_copies: int = 0
    """How many copies it will get from `runtime.frozen_copy`, which the memory plan counts too."""
