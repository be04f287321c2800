"""From defaults, presets and overrides to a checked `Config` of live components."""
