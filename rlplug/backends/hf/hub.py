"""From a model's name to its files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from rlplug.interfaces.errors import RlplugError, first_line
from rlplug.toolkit.paths import existing_path, nearest_paths

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["*.json", "model*.safetensors", "adapter_model.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]


def model_folder(name: str, option: str, revision: str | None = None, with_code: bool = False) -> Path:
    folder = fetch(name, option, revision, with_code)
    if not (folder / "config.json").is_file():
        raise RlplugError(f"{option}: '{name}' has no config.json. Give a Hugging Face model's folder or hub name.")
    if not any(folder.glob("model*.safetensors")):
        raise RlplugError(f"{option}: '{name}' has no safetensors weights. Convert it with save_pretrained.")
    return folder


def fetch(name: str, option: str, revision: str | None = None, with_code: bool = False) -> Path:
    """A local folder as it is, or a hub repository's download."""
    if Path(name).expanduser().exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        return existing_path(name, option)

    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        files = FILES + ["*.py"] * with_code
        with _download_bar() as bar:
            got = snapshot_download(
                name,
                revision=revision,
                allow_patterns=files,
                ignore_patterns="*/*",
                local_files_only=constants.HF_HUB_OFFLINE,  # Given a commit, version 1 asks the hub all the same.
                tqdm_class=bar,
            )
        return Path(got)
    except GatedRepoError as error:
        raise RlplugError(
            f"{option}: '{name}' is gated. Please log in and accept its licence at {constants.ENDPOINT}/{name}. "
            "To log in, run `hf auth login` or set HF_TOKEN."
        ) from error
    except (OSError, ValueError) as error:
        cached = (
            path.name.split("--", 1)[1].replace("--", "/") for path in Path(constants.HF_HUB_CACHE).glob("models--*")
        )
        near = get_close_matches(name, {DEFAULT_MODEL, *cached} - {name}, n=2) + nearest_paths(Path(name))
        hint = f"Did you mean {' or '.join(near)}?" if near else "Check its spelling, your access and the network."
        raise RlplugError(
            f"{option}: '{name}' is not a folder, and the hub did not serve it ({first_line(error):.80}). {hint}"
        ) from error


@contextmanager
def _download_bar() -> Iterator[Any]:
    """A bar for bytes, once there are some to download. The hub's own also counts files, even when all are cached."""
    from huggingface_hub.utils.tqdm import tqdm

    with ExitStack() as bars:

        class DownloadBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                options["disable"] = options.get("disable") if options.get("unit") == "B" else True
                super().__init__(*args, **options | {"leave": False})  # type: ignore[no-untyped-call]
                bars.callback(self.close)

            def display(self, *args: Any, **options: Any) -> Any:
                return super().display(*args, **options) if self.total else False

        yield DownloadBar
