"""Dialogues and tool use. An episode is a chain of turns."""
