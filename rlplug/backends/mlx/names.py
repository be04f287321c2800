"""From the names in an mlx-lm model to those in the checkpoint's own transformers class."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Names:
    rules: tuple[tuple[str, str], ...]
    """Patterns and their replacements, in order."""

    @staticmethod
    def of(config: dict[str, Any], layout_version: int) -> "Names":
        model_type = config.get("model_type", "")
        if model_type == "gpt2":
            return Names(((r"^model\.", "transformer."),))
        if layout_version == 1:
            return Names(())
        rules = [
            (r"^language_model\.model\.", "model.language_model." if config.get("text_config") else "model."),
            (r"^language_model\.", ""),
            (r"\.(switch_mlp|experts\.switch_glu)\b", ".experts"),
            (r"\.router\.layer\b", ".router"),
        ]
        if model_type in ("mixtral", "minimax", "minimax_m2"):
            rules.append((r"\.block_sparse_moe\.", ".mlp."))
        return Names(tuple(rules))

    def __call__(self, name: str) -> str:
        for pattern, replacement in self.rules:
            name = re.sub(pattern, replacement, name)
        return name


def within_block(name: str) -> str:
    """From the block's number on, which no wrapper around the model changes. Outside blocks, the last two parts."""
    found = re.search(r"\.\d+\..*", name)
    return found[0] if found else ".".join(name.split(".")[-2:])
