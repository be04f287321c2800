"""Reads a run's stored images for a browser."""

import io
from pathlib import Path

from rlplug.interfaces.image_files import decoded
from rlplug.runs.stored_images import stored_image


def own_image(run_dir: Path, digest: str) -> Path | None:
    """The file of an image, unless a link leads out of the run's folder."""
    file = stored_image(run_dir, digest)
    return file if file and file.resolve().is_relative_to(run_dir.resolve()) else None


def as_png(file: Path, largest_side: int) -> bytes:
    """The pixels as the model got them. Browsers lack some formats, and the file's own bytes might be a script."""
    picture = decoded(file.read_bytes())
    picture.thumbnail((largest_side, largest_side))
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=1)
    return content.getvalue()
