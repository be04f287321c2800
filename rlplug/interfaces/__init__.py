"""What a plugin sees: types, base classes, settings, hooks and errors."""
