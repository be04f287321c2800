"""Recorded episodes are those that training saw."""

import math

from helpers import TASK, make_turn
from hypothesis import given
from hypothesis import strategies as st

from rlplug import Group
from rlplug.transcripts.episodes import episode_paths, episode_return
from rlplug.transcripts.text import find_all

TURNS = st.tuples(st.none() | st.integers(0, 9), st.none() | st.integers(-3, 3), st.booleans(), st.integers(0, 2))


@given(st.lists(TURNS, min_size=1, max_size=8), st.booleans())
def test_episodes_and_returns_are_those_of_the_group(drawn, is_numbered):
    turns = []
    for parent, reward, has_failed, number in drawn:
        parent = turns[parent % len(turns)] if turns and parent is not None else None
        fields = {"reward": reward, "reward_failed": has_failed, "episode": number if is_numbered else None}
        turns.append(make_turn(parent=parent, **fields))
    parents = [turns.index(turn.parent) if turn.parent else None for turn in turns]
    episodes = [[turns[index] for index in path] for path in episode_paths(parents, [turn.episode for turn in turns])]
    assert episodes == Group(TASK, turns).episodes()
    returns = [episode_return([x.reward for x in each], any(x.reward_failed for x in each)) for each in episodes]
    assert returns == [None if math.isnan(value) else value for value in Group(TASK, turns).returns()]


def test_a_match_is_marked_in_its_place_where_case_folding_lengthens_the_text():
    text = "Größe der Straße\n\nist"
    assert [text[start:end] for start, end in find_all(text, "STRASSE IST")] == ["Straße\n\nist"]
