"""From finished runs to a verdict."""
