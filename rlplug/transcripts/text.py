"""Finds a searched text in a completion, and cuts long texts down to the part that is worth showing."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from os.path import commonprefix

Span = tuple[int, int]
SHARED_START = 100
"""Texts that agree in so many first characters share an instruction."""
CONTEXT = 30
"""The characters that are shown before the first difference."""


def search_pattern(sought: str) -> str:
    """A regular expression for case-folded text. A space matches any white space, since a form takes no line break."""
    return r"\s+".join(map(re.escape, re.split(r"\s+", sought.casefold())))


def find_all(text: str, sought: str | None) -> list[Span]:
    if not sought:
        return []
    folded = text.casefold()
    spans = [found.span() for found in re.finditer(search_pattern(sought), folded)]
    if not spans or len(folded) == len(text):
        return spans
    # Case folding has lengthened some characters, so indices are mapped back.
    ends = list(accumulate(len(char.casefold()) for char in text))
    return [(bisect_right(ends, start), bisect_left(ends, end) + 1) for start, end in spans]


def pieces(text: str, spans: Sequence[Span], offset: int = 0) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether it lies in a span. The spans count from `offset` before the text."""
    result = []
    done = 0
    for start, end in spans:
        start = min(max(start - offset, 0), len(text))
        end = min(max(end - offset, 0), len(text))
        if start < end:
            result += [(text[done:start], False), (text[start:end], True)]
            done = end
    return [*result, (text[done:], False)]


def excerpt(text: str, sought: str | None, margin: int = 160) -> list[tuple[str, bool]]:
    """The pieces around the first match, or else the text's end."""
    spans = find_all(text, sought)
    if not spans:
        return [(ending(text, 2 * margin), False)]
    start, end = spans[0]
    return [(ending(text[:start], margin), False), (text[start:end], True), (beginning(text[end:], margin), False)]


def beginning(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def ending(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[-length:]}"


def from_first_difference(texts: Sequence[str]) -> list[str]:
    """Each text without the long start that it shares with others."""
    starts = dict.fromkeys(texts, 0)
    pending = [(list(starts), 0)]
    while pending:
        members, offset = pending.pop()
        by_start = defaultdict(list)
        for text in members:
            by_start[text[offset : offset + SHARED_START]].append(text)
        for alike in by_start.values():
            if len(alike) > 1:
                shared = len(commonprefix(alike))  # noqa: RUF071
                starts |= dict.fromkeys(alike, shared)
                pending.append((alike, shared))
    return [_from_word(text, starts[text] - CONTEXT) if starts[text] else text for text in texts]


def _from_word(text: str, start: int) -> str:
    space = re.search(r"\s+", text[start : start + CONTEXT])
    return f"…{text[start + (space.end() if space else 0) :]}"
