"""Gymnasium control. A turn is an episode, and a token is one of its steps."""
