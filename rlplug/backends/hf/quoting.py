"""Keeps a special token that a text spells out as text, on its way through a chat template."""

import re
from collections.abc import Iterable

# These stand in for text while a template is rendered. No template trims, escapes or recases them, and the digits are
# there so that no prompt holds them by chance.
ESCAPE = "0rlplug0c41f9e27b85d03a6"
MARK = f"{ESCAPE}mark0"


class Quoting:
    def __init__(self, special_tokens: Iterable[str]) -> None:
        self._stand_ins = {token: f"{ESCAPE}{token.encode().hex()}q" for token in (ESCAPE, *special_tokens)}
        self._tokens = {stand_in: token for token, stand_in in self._stand_ins.items()}
        self._special = any_of(self._stand_ins)

    def quote(self, text: str) -> str:
        return self._special.sub(lambda token: self._stand_ins[token[0]], text)

    def pieces(self, text: str) -> list[tuple[str, bool]]:
        """The text in order, with whether each piece was quoted. What only looks like a stand-in is ordinary text."""
        pieces, start = [], 0
        for found in re.finditer(f"{ESCAPE}[0-9a-f]+q", text):
            if found[0] in self._tokens:
                pieces += [(text[start : found.start()], False), (self._tokens[found[0]], True)]
                start = found.end()
        return [*pieces, (text[start:], False)]


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """The longest comes first, as in a tokenizer."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
