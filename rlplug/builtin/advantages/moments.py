"""Means and deviations of returns, in which NaN marks an unscored episode."""

import numpy as np

from rlplug import Floats, Turn


def centred(returns: Floats) -> Floats:
    """Minus the mean of those that are scored. Equal returns give exact zeros, whatever the rounding of their mean."""
    scored = returns[~np.isnan(returns)]
    return returns - (scored[0] + (scored - scored[0]).mean()) if len(scored) else returns


def deviation(returns: Floats) -> float:
    """Unbiased, over those that are scored; 0 for fewer than two."""
    scored = returns[~np.isnan(returns)]
    return float(centred(scored).std(ddof=1)) if len(scored) > 1 else 0.0


def whitened(rows: dict[Turn, Floats], ddof: int, floor: float = 0.0, eps: float = 0.0) -> dict[Turn, Floats]:
    """Centred over all the rows' tokens, and divided by `sqrt(max(variance, floor) + eps)`."""
    if not rows:
        return {}
    flat = centred(np.concatenate(list(rows.values())))
    variance = flat.var(ddof=ddof) if len(flat) > ddof else 0.0
    cuts = np.cumsum([len(row) for row in rows.values()])[:-1]
    return dict(zip(rows, np.split(flat / np.sqrt(max(variance, floor) + eps), cuts), strict=True))
