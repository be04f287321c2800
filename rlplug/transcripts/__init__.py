"""Turns recorded rollouts into something to read, for the pages of `rlplug view` and `rlplug compare`.

`episodes.py` splits a group into episodes, `layout.py` puts an episode's messages and completions in order, and
`templates/episode.html` renders them.
"""
