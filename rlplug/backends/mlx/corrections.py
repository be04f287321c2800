"""Corrects the architectures that mlx-lm computes differently from transformers.

Most corrections are mixins. `modules.extend` adds one to a single module, with the attributes that the mixin reads.
"""

import inspect
import math
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models import cache as caches
from mlx_lm.models import gemma, gemma2, gemma3_text, gemma4_text, ministral3, rope_utils
from mlx_lm.models.base import create_attention_mask
from transformers import CONFIG_MAPPING

from rlplug.backends.mlx.modules import extend
from rlplug.interfaces.errors import RlplugError

WINDOW_IN_EVERY_LAYER = ("mistral", "mixtral", "phi3", "phimoe", "starcoder2")


def correct(model: Any, config: dict[str, Any]) -> None:
    """Applies every correction that the loaded model needs. `config` is that of the language model."""
    _correct_ropes(model, config)
    for module in model.modules():
        if isinstance(module, gemma.MLP):
            extend(module, _TanhGelu)
        elif isinstance(module, gemma2.Attention) and module.repeats > 1:
            extend(module, _GroupedHeads)
        elif isinstance(module, gemma3_text.Gemma3Model):
            scale = math.sqrt(module.args.hidden_size)
            extend(module.embed_tokens, _ExactEmbeddingScale, gain=scale / mx.array(scale, mx.bfloat16).item())
        elif isinstance(module, ministral3.TransformerBlock):
            rope = config["rope_parameters"]
            extend(module, _WithoutScale)
            extend(
                module.self_attn,
                ScaledByPosition,
                beta=rope["llama_4_scaling_beta"],
                period=rope["original_max_position_embeddings"],
            )
    _correct_sliding_window(model, config)


def embedding_scale(body: Any) -> float:
    """The factor by which the body multiplies any embeddings that it is given, in the families that take images."""
    if isinstance(body, gemma3_text.Gemma3Model):
        return mx.array(math.sqrt(body.args.hidden_size), mx.bfloat16).item()
    return body.embed_scale if isinstance(body, gemma4_text.Gemma4TextModel) else 1.0


def _correct_sliding_window(model: Any, config: dict[str, Any]) -> None:
    window = _ignored_window(model, config)
    if window is None:
        return
    windowed = _windowed_layers(config, len(model.layers))
    if windowed is None or not all(_has_usual_attention(model.layers[index]) for index in windowed):
        raise RlplugError(
            f"mlx-lm ignores this model's sliding window, so past {window} tokens it would be another model. "
            "Set backend=torch."
        )
    for index in windowed:
        extend(model.layers[index].self_attn, _Windowed, sliding_window=window)


def _ignored_window(model: Any, config: dict[str, Any]) -> int | None:
    """The config's sliding window, if it can have an effect and mlx-lm does not apply it."""
    window = config.get("sliding_window")
    if not window or not config.get("use_sliding_window", True):
        return None
    model_type = config["model_type"]
    # A config may keep the key from the model that it was copied from, though its own architecture has no window.
    if model_type not in CONFIG_MAPPING or not hasattr(CONFIG_MAPPING[model_type], "sliding_window"):
        return None
    if window >= config.get("max_position_embeddings", math.inf):
        return None
    is_applied = any(isinstance(layer, caches.RotatingKVCache) for layer in caches.make_prompt_cache(model))
    return None if is_applied else window


def _has_usual_attention(layer: Any) -> bool:
    """Whether the block's attention takes `(x, mask, cache)`, as `_Windowed` needs."""
    return "self_attn" in layer and list(inspect.signature(layer.self_attn).parameters)[1:] == ["mask", "cache"]


def _windowed_layers(config: dict[str, Any], count: int) -> list[int] | None:
    """Which of `count` layers have the sliding window, or None if the config does not tell."""
    model_type = config.get("model_type")
    if config.get("layer_types"):
        return [index for index, kind in enumerate(config["layer_types"]) if kind == "sliding_attention"]
    if model_type == "gemma2":
        return list(range(0, count, 2))
    if model_type in ("qwen2", "qwen3") and "max_window_layers" in config:
        return list(range(config["max_window_layers"], count))
    return list(range(count)) if model_type in WINDOW_IN_EVERY_LAYER else None


def _correct_ropes(model: Any, config: dict[str, Any]) -> None:
    """Applies the config's settings for the rotary embedding that mlx-lm ignores."""
    scaling = config.get("rope_scaling") or {}
    owners = [module for module in model.modules() if "rope" in module]
    is_unscaled = all(type(owner.rope) is nn.RoPE and owner.rope.scale == 1 for owner in owners)
    ignores_scaling = is_unscaled and scaling.get("type") in ("linear", "llama3", "yarn")
    for owner in owners:
        rope = owner.rope
        if ignores_scaling and not config.get("sliding_window"):
            longest = config.get("max_position_embeddings")
            rope = rope_utils.initialize_rope(rope.dims, rope.base, rope.traditional, scaling, longest)
            owner.rope = rope
        if config.get("rope_interleave") is False and config.get("model_type") == "deepseek_v3":
            rope.traditional = False
        if isinstance(rope, rope_utils.YarnRoPE):
            rope.mscale = scaling.get("attention_factor") or rope.mscale
            if scaling.get("truncate") is False:
                rope._freqs = _untruncated_yarn(rope.dims, config["rope_theta"], scaling)
        elif isinstance(rope, rope_utils.SuScaledRoPE) and config.get("model_type") == "phi3":
            short = mx.array(scaling["short_factor"], mx.float32)
            long = mx.array(scaling["long_factor"], mx.float32)
            extend(rope, _LongRope, long_freqs=rope._freqs, short_freqs=rope._freqs / long * short)


def _untruncated_yarn(dims: int, base: float, scaling: dict[str, Any]) -> mx.array:
    """YaRN's periods (Peng et al. 2023, arXiv:2309.00071), with a ramp whose ends are not rounded to whole pairs."""

    def pair_that_turns(times: float) -> float:
        """The index, as a float, of the pair of dimensions that turns so many times within the original context."""
        return dims * math.log(scaling["original_max_position_embeddings"] / (times * math.tau)) / (2 * math.log(base))

    # 32 and 1 are YaRN's defaults. Pairs below `low` keep their period, and pairs above `high` are fully stretched.
    low = max(pair_that_turns(scaling.get("beta_fast") or 32), 0)
    high = min(pair_that_turns(scaling.get("beta_slow") or 1), dims - 1)
    pairs = mx.arange(dims // 2, dtype=mx.float32)
    # 0.001 only avoids a division by 0.
    interpolated = mx.clip((pairs - low) / (high - low or 0.001), 0, 1)
    return base ** (2 * pairs / dims) / (1 - interpolated + interpolated / scaling["factor"])


class _LongRope(nn.Module):
    """Phi-3's rotary embedding, which switches factors with the length. mlx-lm always takes the long ones."""

    def __call__(self, x: mx.array, offset: int = 0) -> Any:
        is_long = offset + x.shape[-2] > self.original_max_position_embeddings
        self._freqs = self.long_freqs if is_long else self.short_freqs
        return super().__call__(x, offset)


class _Windowed(nn.Module):
    """Attention that makes its own mask, with a sliding window."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
        mask = create_attention_mask(x, cache, self.sliding_window, return_array=isinstance(mask, mx.array))
        return super().__call__(x, mask, cache)


class _GroupedHeads(nn.Module):
    """Gemma 2's attention, whose scores have two axes of heads. A mask by row gets a further axis to match them."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
        if mask is not None and mask.ndim == 4:
            mask = mask[:, None]
        return super().__call__(x, mask, cache)


class _WithoutScale(nn.Module):
    """A Ministral 3 block that drops mlx-lm's query scale, which assumes consecutive positions in a row."""

    def __call__(self, x: mx.array, attn_scale: Any, mask: Any = None, cache: Any = None) -> Any:
        return super().__call__(x, None, mask, cache)


class ScaledByPosition(nn.Module):
    """Ministral 3's attention, which takes its queries' scale from each token's own position."""

    def __call__(self, x: mx.array, attn_scale: None, mask: Any = None, cache: Any = None) -> Any:
        offset = mx.array(0 if cache is None else cache.offset)
        # A prefix tree gives each token's position, [rows, tokens]. mlx-lm's caches give only the first position.
        positions = offset if offset.ndim == 2 else offset.reshape(-1, 1) + mx.arange(x.shape[1])
        scale = 1 + self.beta * mx.log(1 + positions // self.period)
        return super().__call__(x, scale[:, None, :, None].astype(x.dtype), mask, cache)


class _TanhGelu(nn.Module):
    """Gemma's MLP with the tanh approximation of GELU, where mlx-lm takes the exact one."""

    def __call__(self, x: mx.array) -> Any:
        return self.down_proj(nn.gelu_approx(self.gate_proj(x)) * self.up_proj(x))


class _ExactEmbeddingScale(nn.Module):
    """mlx-lm rounds Gemma 3's embedding scale to bfloat16 in every precision. `gain` undoes that."""

    def __call__(self, tokens: mx.array) -> Any:
        embedded = super().__call__(tokens)
        return embedded if embedded.dtype == mx.bfloat16 else embedded * self.gain
