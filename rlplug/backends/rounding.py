from typing import Literal

Rounding = Literal["unbiased", "nearest"]
