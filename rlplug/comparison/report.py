"""`rlplug.compare`. What it needs is imported late, so that importing rlplug stays quick."""

from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError


def compare(
    *folders: str | Path,
    baseline: str | None = None,
    metric: str = "eval/reward",
    html: str | Path | None = None,
    plot: str | Path | None = None,
) -> dict[str, Any]:
    """What `rlplug compare --json` prints. `html` and `plot` are files to write the page and its plot to."""
    from rlplug.comparison import verdict

    comparison = verdict.compare(folders, baseline, metric)
    if html or plot:
        from rlplug.comparison.page import page
        from rlplug.comparison.plot import draw

        png = draw(comparison)
        for file, content in ((plot, png), (html, page(comparison, png).encode(errors="backslashreplace"))):
            try:
                if file:
                    Path(file).expanduser().write_bytes(content)
            except OSError as error:
                raise RlplugError(
                    f"Cannot write {file} ({error.strerror}). Choose another --html or --plot."
                ) from error
    return comparison.summary()
