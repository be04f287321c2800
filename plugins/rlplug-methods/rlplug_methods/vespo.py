import math
from dataclasses import dataclass

from rlplug import ArrayNamespace, Config, Loss, LossInputs, LossOutput, RlplugError, option

LEAST_WEIGHT, LARGEST_LOG = 1e-8, 20.0


@dataclass
class VESPO(Loss):
    """The policy gradient times w^k exp(λ(1 - w)), a smooth bump in the completion's ratio w (arXiv:2602.10693)."""

    vanishes = True

    k_positive: float = option(2.0, at_least=0)
    lambda_positive: float = option(3.0, above=0)
    k_negative: float = option(3.0, at_least=0)
    lambda_negative: float = option(2.0, above=0)

    def check(self, config: Config) -> None:
        if config.loss.mismatch.mode.startswith("sequence"):
            raise RlplugError("vespo multiplies the tokens' weights itself. Set loss.mismatch.mode=token_truncate.")

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        logs = xp.clip(xp.stop_gradient(inputs.logprobs) - inputs.old_logprobs, -LARGEST_LOG, LARGEST_LOG)
        if self.mismatch.mode != "none":
            logs = logs + inputs.mask * xp.log(xp.maximum(self.mismatch.weights(inputs, xp), LEAST_WEIGHT))
        log_w = xp.clip(xp.sum(logs, axis=1, keepdims=True), math.log(LEAST_WEIGHT), LARGEST_LOG)
        k = xp.where(inputs.advantages >= 0, self.k_positive, self.k_negative)
        decay = xp.where(inputs.advantages >= 0, self.lambda_positive, self.lambda_negative)
        phi = xp.exp(k * log_w + decay * (1 - xp.exp(log_w)))
        # The mismatch weights are within phi, so the core must not multiply by them again.
        return LossOutput(0 * inputs.mask, {"vespo/phi": phi}, regularizer=-phi * inputs.advantages * inputs.logprobs)
