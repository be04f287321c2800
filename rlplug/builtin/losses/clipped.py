from dataclasses import dataclass

from rlplug import Array, ArrayNamespace, Loss, LossInputs, LossOutput, option


@dataclass
class Clipped(Loss):
    """PPO's clipped loss (Schulman et al. 2017, arXiv:1707.06347)."""

    vanishes = True  # The loss is 0 where the advantages are 0, so such turns skip the forward pass.

    clip_low: float = option(0.2, at_least=0)
    """The ratio is clipped below at 1 - `clip_low`. TRL calls it `epsilon`."""
    clip_high: float = option(0.2, at_least=0)
    """The ratio is clipped above at 1 + `clip_high`. TRL calls it `epsilon_high`."""
    dual_clip: float | None = option(None, above=1)
    """Caps the ratio where the advantage is negative (Ye et al. 2020, arXiv:1912.09729)."""

    def ratio(self, inputs: LossInputs, xp: ArrayNamespace) -> Array:
        """Each token's importance ratio, [turns, tokens]."""
        return xp.exp(inputs.logprobs - inputs.old_logprobs)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        ratio = self.ratio(inputs, xp)
        advantages = inputs.advantages
        # PPO's min(ratio * A, clip(ratio) * A) applies only the lower bound where A < 0, and only the upper elsewhere.
        floored = xp.maximum(ratio, 1 - self.clip_low)
        if self.dual_clip is not None:
            floored = xp.minimum(floored, self.dual_clip)
        capped = xp.minimum(ratio, 1 + self.clip_high)
        bounded = xp.where(advantages < 0, floored, capped)
        is_clipped = (bounded != ratio) & (advantages != 0)
        return LossOutput(-bounded * advantages, {"clip_fraction": xp.where(is_clipped, 1.0, 0.0)})
