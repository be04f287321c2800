"""The vocabulary head in chunks: log-probs and entropies, without ever holding all the logits."""

import inspect
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx import nn

from rlplug.backends.mlx.distributions import Unembedding
from rlplug.backends.mlx.modules import body_name, body_of, dequantised, embedding_of, language_model


@dataclass(frozen=True)
class Head:
    """Logits are `cap * tanh(scale * layer(hidden) / cap)`."""

    layer: Any
    scale: float
    cap: float | None

    @staticmethod
    def of(model: Any) -> "Head | None":
        """None unless this formula reproduces the model's own forward pass."""
        owner, body = language_model(model), body_of(model)
        if body is None or (layer := owner.get("lm_head", embedding_of(body))) is None or "weight" not in layer:
            return None
        args = getattr(owner, "args", None)
        scale = (getattr(args, "logit_scale", None) or 1.0) / (getattr(args, "logits_scaling", None) or 1.0)
        head = Head(layer, scale, getattr(args, "final_logit_softcapping", None))
        return head if head._matches(model) else None

    def logits(self, hidden: mx.array) -> mx.array:
        return self._finish(getattr(self.layer, "as_linear", self.layer)(hidden))

    def score(
        self, hidden: mx.array, rows: mx.array, targets: mx.array, temperature: float, chunk_bytes: float
    ) -> tuple[mx.array, mx.array]:
        """The log-prob of each target under its row of `hidden`, and that row's entropy.

        It goes through the vocabulary in slices. Each waits for the one before, or MLX would run many at once.
        """
        weight, bias = self._weights()
        width = max(int(chunk_bytes / 4 / len(hidden)), 1)
        parts = [slice(start, start + width) for start in range(0, len(weight), width)]

        def logits_of(hidden: mx.array, weight: mx.array, bias: mx.array) -> mx.array:
            return self._finish(hidden @ weight.T + bias) / temperature

        def place(part: slice, logits: mx.array) -> tuple[mx.array, mx.array]:
            columns = targets - part.start
            return (columns >= 0) & (columns < logits.shape[1]), mx.clip(columns, 0, logits.shape[1] - 1)

        def forward(hidden: mx.array, weight: mx.array, bias: mx.array) -> tuple[mx.array, ...]:
            picked, slices = mx.zeros(len(targets)), []
            for part in parts:
                logits = logits_of(hidden, weight[part], bias[part])
                inside, columns = place(part, logits)
                picked, top = mx.where(inside, logits[rows, columns], picked), logits.max(1, keepdims=True)
                mass = mx.exp(shifted := logits - top)
                slices.append(mx.stack([top[:, 0], _row_sums(mass), _row_sums(mass * shifted)]))
                (hidden,) = mx.depends([hidden], [picked, slices[-1]])
            tops, masses, moments = mx.stack(slices, 1)
            normaliser = mx.logsumexp(tops + mx.log(masses), 0)
            offsets = tops - normaliser
            return picked - normaliser[rows], -(mx.exp(offsets) * (moments + offsets * masses)).sum(0), normaliser

        def backward(inputs: Any, cotangents: Any, outputs: Any) -> tuple[mx.array, ...]:
            """With p the softmax and H its entropy: d log p[t] / dz = onehot(t) - p, dH / dz = -p (log p + H)."""
            (hidden, weight, bias), (d_logprobs, d_entropy, _), (_, entropy, normaliser) = inputs, cotangents, outputs
            d_rows = mx.zeros(len(hidden)).at[rows].add(d_logprobs)[:, None]
            d_hidden, d_weights, d_biases = mx.zeros(hidden.shape), [], []
            (hidden,) = mx.depends([hidden], [d_rows])
            for part in parts:
                logits = logits_of(hidden, weight[part], bias[part])
                inside, columns = place(part, logits)
                logprobs = logits - normaliser[:, None]
                d_logits = -mx.exp(logprobs) * (d_rows + d_entropy[:, None] * (logprobs + entropy[:, None]))
                d_logits = d_logits.at[rows, columns].add(d_logprobs * inside)
                slope = 1 - mx.square(logits * temperature / self.cap) if self.cap else 1.0
                d_products = (d_logits * (slope * self.scale / temperature)).astype(hidden.dtype)
                d_hidden = d_hidden + d_products @ weight[part]
                d_weights.append(d_products.T @ hidden)
                d_biases.append(d_products.sum(0))
                waits = {"weight": d_weights[-1], "bias": d_biases[-1]}
                (hidden,) = mx.depends([hidden], [d_hidden, *(waits[name] for name in trained & waits.keys())])
            return d_hidden.astype(hidden.dtype), mx.concatenate(d_weights), mx.concatenate(d_biases)

        trained = set(self.layer.trainable_parameters())
        chunked: Any = mx.custom_function(forward)
        chunked.vjp(backward)
        logprobs, entropy, _ = chunked(hidden.astype(weight.dtype), weight, bias)
        return logprobs, entropy[rows]

    def unembedding(self) -> Unembedding:
        return Unembedding(self._weights(), self.scale, self.cap, bool(self.layer.trainable_parameters()))

    def _finish(self, products: mx.array) -> mx.array:
        logits = products.astype(mx.float32) if self.scale == 1 else products.astype(mx.float32) * self.scale
        return mx.tanh(logits / self.cap) * self.cap if self.cap else logits

    def _weights(self) -> tuple[mx.array, mx.array]:
        weight = dequantised(self.layer)
        return weight, self.layer.get("bias", mx.zeros(len(weight), weight.dtype))

    def _matches(self, model: Any) -> bool:
        owner, body, tokens = language_model(model), body_of(model), mx.arange(3, 7)[None]
        parameters = inspect.signature(body).parameters
        if (
            "cache" not in parameters
            or sum(x.default is x.empty for name, x in parameters.items() if name != "cache") > 1
        ):
            return False
        # Amplified, small logits too show a cap that the config does not declare.
        hidden = body(tokens, cache=None).astype(mx.float32) * 64
        owner[body_name(model)] = _Constant(body, hidden)
        try:
            own = model(tokens)
        except (AttributeError, TypeError, ValueError):  # It wants more of its body than hidden states.
            return False
        finally:
            owner[body_name(model)] = body
        ours = self.logits(hidden)
        return bool(own.shape == ours.shape and mx.allclose(own, ours, rtol=1e-4, atol=1e-4))


def _row_sums(x: mx.array, run: int = 256) -> mx.array:
    """In two stages. On a CPU, MLX adds terms one by one, and a likely token's mass would round away the tail's."""
    return mx.pad(x, [(0, 0), (0, -x.shape[1] % run)]).reshape(len(x), -1, run).sum(2).sum(1)


class _Constant(nn.Module):
    """A body whose output is given."""

    def __init__(self, body: Any, hidden: mx.array) -> None:
        super().__init__()
        dict.update(self, body)
        self.args, self._hidden = getattr(body, "args", None), hidden

    def __call__(self, *_: Any, **__: Any) -> mx.array:
        return self._hidden
