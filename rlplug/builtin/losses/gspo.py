from dataclasses import dataclass

from rlplug import Aggregation, Array, ArrayNamespace, LossInputs, option
from rlplug.builtin.losses.clipped import Clipped


@dataclass
class GSPO(Clipped):
    """PPO's clipped loss on the geometric mean of a completion's ratios (Zheng et al. 2025, arXiv:2507.18071)."""

    aggregation: Aggregation = "sequence_mean"
    clip_low: float = option(3e-4, at_least=0)
    clip_high: float = option(4e-4, at_least=0)

    def ratio(self, inputs: LossInputs, xp: ArrayNamespace) -> Array:
        """[turns, tokens]: the turn's ratio at each token, with a gradient only through that token's log-prob.

        This is the paper's GSPO-token. It equals GSPO if a turn has one advantage, and allows one for each token.
        """
        detached = xp.stop_gradient(inputs.logprobs)
        mean_log_ratio = xp.sum(detached - inputs.old_logprobs, axis=1, keepdims=True) / inputs.lengths
        return xp.exp(mean_log_ratio + (inputs.logprobs - detached))  # The difference is 0, but has a gradient.
