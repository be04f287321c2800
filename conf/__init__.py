"""Defaults and presets. This folder is installed as `rlplug.conf`."""
