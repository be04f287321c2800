"""Whether a run may resume under the config that it is given."""

from rlplug.config.values import describe
from rlplug.interfaces.component import options_of, stored_defaults, walk
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.keys import flatten, join, within
from rlplug.interfaces.settings import Config
from rlplug.runs.folder import RunFolder


def check_unchanged(folder: RunFolder, config: Config) -> None:
    was, now = flatten(folder.config()), flatten(describe(config))
    for path, section in walk(config):
        if (defaults := stored_defaults(type(section))) and any(within(key, [path]) for key in was):
            was = flatten(defaults, path) | was
    # An option added since the run began is no change, but a further entry is, such as a reward or a keyword.
    options = (join(path, option.name) for path, section in walk(config) for option in options_of(section))
    free = config.may_change() + [option for option in options if not any(within(key, [option]) for key in was)]
    if keys := [key for key in was | now if was.get(key) != now.get(key) and not within(key, free)]:
        changes = "; ".join(f"{key}: {was.get(key)!r} -> {now.get(key)!r}" for key in keys[:6])
        raise RlplugError(f"The config differs from {folder.path}'s ({changes}). Undo that, or use a new run_dir.")
