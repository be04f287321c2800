"""Translates the names of an mlx-lm model's weights to those in the checkpoint's own transformers class.

Both back ends must call a weight by the same name, since adapters are stored by name, and the name seeds the noise with
which the weight is rounded to 16 bits (`backends/rounding.py`).
"""

import re
from dataclasses import dataclass
from typing import Any

WITH_TEXT_MODEL = ("idefics3", "smolvlm")
"""The families in which transformers calls the language model `text_model`."""


@dataclass(frozen=True)
class Names:
    """`names(name)` is transformers' name for the weight or module that the mlx-lm model calls `name`."""

    rules: tuple[tuple[str, str], ...]
    """Patterns and their replacements, in order."""

    @staticmethod
    def of(config: dict[str, Any]) -> "Names":
        model_type = config.get("model_type", "")
        if model_type == "gpt2":
            return Names(((r"^model\.", "transformer."),))
        body = "model."
        if config.get("text_config") or config.get("vision_config"):  # The text model is nested one level deeper.
            body = "model.text_model." if model_type in WITH_TEXT_MODEL else "model.language_model."
        rules = [
            (r"^tower\.", "model."),  # A vision tower, which the model holds only if it trains.
            (r"^language_model\.model\.", body),  # The blocks and embeddings of a wrapped text model.
            (r"^language_model\.", ""),  # Its `lm_head`.
            (r"\.(switch_mlp|experts\.switch_glu)\b", ".experts"),  # A block's experts. Gemma 4 has the second name.
            (r"\.router\.layer\b", ".router"),  # Granite MoE's router.
        ]
        if model_type in ("mixtral", "minimax", "minimax_m2"):
            rules.append((r"\.block_sparse_moe\.", ".mlp."))
        return Names(tuple(rules))

    def __call__(self, name: str) -> str:
        for pattern, replacement in self.rules:
            name = re.sub(pattern, replacement, name)
        return name


def within_block(name: str) -> str:
    """The end of a name, which is the same in a checkpoint's files and in the loaded model.

    `model.layers.3.mlp` gives `.3.mlp`. Outside the blocks it is the last two parts, such as `norm.weight`.
    """
    found = re.search(r"\.\d+\..*", name)
    if found:
        return found[0]
    return ".".join(name.split(".")[-2:])
