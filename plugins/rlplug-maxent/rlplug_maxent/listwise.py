"""`loss=listwise`, from the MaxEnt-GRPO project.

The loss couples a group's episodes, which micro-batches may split. So `prepare` computes the loss and its slope in each
episode's log-prob from a pass without gradients, and `compute` backpropagates that slope one turn at a time. The
weights are the same in both passes, so the gradient is exact.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlplug import (
    Aggregation,
    ArrayNamespace,
    Config,
    Floats,
    Group,
    Loss,
    LossInputs,
    LossOutput,
    Needs,
    Prepared,
    RlplugError,
    Runtime,
    Turn,
    component,
    option,
)
from rlplug_maxent.controllers import BetaControl, TauControl, mean_kl
from rlplug_maxent.distributions import entropy, episode_scores, log_softmax, softmax

MAX_LOG_RATIO = 5.0
"""The bound on an episode's log importance ratio in the PPO term."""


@dataclass(frozen=True)
class Ranking:
    """A group's episodes that are scored and not masked, and the target distribution w over them."""

    episodes: list[list[Turn]]
    targets: Floats


@dataclass
class Listwise(Loss):
    """MaxEnt-GRPO: the cross-entropy from a group's reward-based targets to the softmax of its log-probs.

    The loss is -sum(w * log softmax(s)), averaged over groups, where s holds the episodes' log-probs. The targets are w
    = softmax((log q + beta * reference log-probs) / tau), with q a softmax of the rewards. It reads no advantages.

    q = (1 - G * `q_epsilon`) * softmax(R / `q_temperature`) + `q_epsilon`, for a group of G returns R. Unscored and
    masked episodes are left out of their group. It costs one more forward pass for each update, which makes its
    gradient exact for any `trainer.max_tokens`.

    Two controllers, off by default, adapt tau to a target entropy and beta to a target KL after each optimiser step.
    Let H be the mean entropy of w, E its running mean (0.9 old, 0.1 new), and KL the token mean of k3:

    - `multiplicative` multiplies tau by exp(lr * (target - E)), and beta by 1 + clip(KL / target - 1, ±max_error) /
      horizon.
    - `additive` adds lr * (target - H) to tau, and lr * (KL - target) to beta, which stays at 0 or above.
    """

    aggregation: Aggregation = "sequence_mean"
    """Applies only to the KL and entropy terms. The loss itself is a mean over groups."""
    tau: float = option(0.5, above=0)
    """The temperature of the targets."""
    beta: float = option(0.0, at_least=0, finite=True)
    """The weight of the reference's log-probs in the targets."""
    q_temperature: float = option(1.0, at_least=0, finite=True)
    q_epsilon: float = option(1e-6, at_least=0, finite=True)
    """The least probability in q."""
    normalize_reference: bool = True
    """Whether an episode's log-prob under the reference is a mean over its tokens, not a sum."""
    normalize_policy: bool = False
    """The same for its log-prob under the policy."""
    clip_coef: float = option(0.0, at_least=0, finite=True)
    """The weight of an added PPO term on whole episodes, with the advantage w - 1 / group size."""
    clip_low: float = option(0.2, at_least=0)
    clip_high: float = option(0.2, at_least=0)
    skip_ties: bool = False
    """Leaves out the groups whose rewards are all equal."""
    tau_control: TauControl = field(default_factory=TauControl)
    beta_control: BetaControl = field(default_factory=BetaControl)

    def needs(self) -> Needs:
        return Needs(ref_logprobs=self.beta > 0, group_size=2)

    def check(self, config: Config) -> None:
        # The default estimator and the preset's are only logged. Any other was chosen to have an effect.
        if config.advantage not in [component("advantage", name) for name in ("none", "grpo", "dr_grpo")]:
            raise RlplugError("loss=listwise reads rewards and no advantages. Set advantage=none.")
        if self.q_epsilon * config.generator.group_size >= 1:
            raise RlplugError(f"Set {self.config_key}.q_epsilon below 1 / generator.group_size.")
        if self.beta_control.rule == "multiplicative" and not self.beta:
            raise RlplugError(f"The multiplicative rule never moves beta from 0. Set {self.config_key}.beta above 0.")

    def setup(self, runtime: Runtime) -> None:
        self.tau_control.value = self.tau
        self.beta_control.value = self.beta

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        # A turn of weight 0 is masked out of the loss.
        trained = [turn for group in groups for turn in group.turns if turn.weight]
        rankings = []
        ranked: list[Turn] = []
        for group in groups:
            ranking = self._ranking(group)
            if ranking:
                rankings.append(ranking)
                ranked += [turn for episode in ranking.episodes for turn in episode]
        ranked = list(dict.fromkeys(ranked))  # Episodes may share turns.
        needs_kl = self.beta_control.rule != "none"
        logprobs = runtime.score(trained if needs_kl else ranked)["logprobs"]

        # Each episode's loss and slope are spread over its tokens, which the core then sums.
        values = dict.fromkeys(trained, 0.0)
        slopes = dict.fromkeys(trained, 0.0)
        for ranking in rankings:
            losses, derivatives = self._loss_and_derivative(ranking, logprobs)
            for episode, loss, derivative in zip(ranking.episodes, losses, derivatives, strict=True):
                tokens = sum(len(turn.ids) for turn in episode)
                for turn in episode:
                    values[turn] += loss / tokens
                    slopes[turn] += derivative / tokens if self.normalize_policy else derivative

        self._kl = mean_kl(logprobs) if needs_kl else math.nan
        entropies = [entropy(ranking.targets) for ranking in rankings]
        self._entropy = float(np.mean(entropies)) if entropies else math.nan
        metrics = {
            "tau": self.tau_control.value,
            "beta": self.beta_control.value,
            "kl": self._kl,
            "target_entropy": self._entropy,
            "skipped": 1 - len(rankings) / len(groups),
        }
        for name, value in metrics.items():
            if not math.isnan(value):
                runtime.log(f"maxent/{name}", value)

        weights = dict.fromkeys(trained, 0.0)
        for turn in ranked:
            weights[turn] = 1 / len(rankings)
        return Prepared({"value": values, "slope": slopes}, weights)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        # Each token's term equals `value`, and its derivative in the token's log-prob is `slope`.
        zero_with_gradient = inputs.logprobs - xp.stop_gradient(inputs.logprobs)
        return LossOutput(inputs.constants["value"] + inputs.constants["slope"] * zero_with_gradient)

    def after_update(self, metrics: Mapping[str, float]) -> None:
        self.tau_control.update(self._entropy)
        self.beta_control.update(self._kl)

    def reward_targets(self, returns: Floats) -> Floats:
        """q = (1 - G * q_epsilon) * softmax(returns / q_temperature) + q_epsilon, for G episodes."""
        floor = min(self.q_epsilon, 1 / len(returns))  # A generator may give more episodes than its group size.
        return (1 - len(returns) * floor) * softmax(returns / max(self.q_temperature, 1e-8)) + floor

    def _ranking(self, group: Group) -> Ranking | None:
        """None if the group is left out of the loss."""
        episodes = []
        returns = []
        for episode, total in zip(group.episodes(), group.returns(), strict=True):
            if not np.isnan(total) and all(turn.weight for turn in episode):
                episodes.append(episode)
                returns.append(total)
        if not episodes:
            return None
        q = self.reward_targets(np.array(returns))
        if self.skip_ties and np.ptp(q) <= 1e-8:
            return None

        logits = np.log(np.maximum(q, 1e-12))
        beta = self.beta_control.value
        if beta:
            reference = {turn: np.asarray(turn.ref_logprobs) for turn in group.turns}
            logits += beta * episode_scores(episodes, reference, self.normalize_reference)
        return Ranking(episodes, softmax(logits / self.tau_control.value))

    def _loss_and_derivative(self, ranking: Ranking, logprobs: Mapping[Turn, Floats]) -> tuple[Floats, Floats]:
        """Each episode's share of the group's loss, and the derivative of that loss in the episode's log-prob."""
        w = ranking.targets
        old_logprobs = {}
        for episode in ranking.episodes:
            for turn in episode:
                old_logprobs[turn] = logprobs[turn] if turn.old_logprobs is None else turn.old_logprobs
        scores = episode_scores(ranking.episodes, logprobs, self.normalize_policy)
        log_ratio = scores - episode_scores(ranking.episodes, old_logprobs, self.normalize_policy)

        advantages = w - 1 / len(w)
        ratio = np.exp(np.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO))
        clipped = np.where(advantages < 0, np.maximum(ratio, 1 - self.clip_low), np.minimum(ratio, 1 + self.clip_high))
        ppo_loss = -self.clip_coef * clipped * advantages
        # The ratio is an exponential, so wherever it is not clipped, PPO's term equals its derivative.
        is_unclipped = (clipped == ratio) & (np.abs(log_ratio) <= MAX_LOG_RATIO)

        loss = ppo_loss - w * log_softmax(scores)
        derivative = softmax(scores) - w + ppo_loss * is_unclipped
        return loss, derivative
