"""`Table`: a data set's rows, with look-ups of their columns by name, for `task=file`."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

from rlplug import RlplugError
from rlplug.builtin.tasks.cells import lookup
from rlplug.builtin.tasks.padding import looks_padded
from rlplug.toolkit import Row


class Table:
    """A data set's rows. Not every row need have every column."""

    def __init__(self, rows: Sequence[Row], section: str, ignored: Sequence[str]) -> None:
        self.rows = rows
        self.section = section
        """The source's key in the config, for messages: "task"."""
        self.ignored = ignored
        """The option `ignore_columns`."""
        first, last = (row.place.rpartition(", ")[0] for row in (rows[0], rows[-1]))  # As in "rows.csv, line 3".
        self.name = first if first == last else f"{first} to {last}"
        """The file or data set, for messages."""
        self.column_names: list[str] = list(dict.fromkeys(chain.from_iterable(row.columns for row in rows)))
        self._padded: dict[str, bool] = {}

    def cells(self, key: str) -> Iterator[Any]:
        return (lookup(row.columns, key) for row in self.rows)

    def first_cell(self, key: str) -> Any:
        """The first value in a column that is not blank, or None."""
        return next((cell for cell in self.cells(key) if not is_blank(cell)), None)

    def spellings(self, key: str) -> list[str]:
        """The columns of that name, such as "Final Answer" for `final_answer`. An exact match comes first."""
        matches = [name for name in self.column_names if folded(name) == folded(key)]
        return sorted(matches, key=lambda name: name != key)

    def find(self, *keys: str) -> str | None:
        """The first key under which some row has a value, spelled as in the rows. A key may be a dotted path."""
        for key in keys:
            spellings = self.spellings(key)
            if not spellings and not self.spellings(key.partition(".")[0]):
                continue
            spelled = spellings[0] if spellings else key
            if any(cell is not None for cell in self.cells(spelled)):
                return spelled
        return None

    def usual(self, *keys: str) -> str | None:
        """As `find`, for names that the user did not give. It passes over the columns that they said to ignore."""
        return self.find(*(key for key in keys if not self.is_ignored(key)))

    def require(self, keys: Sequence[str], option: str) -> str:
        """As `find`, but raises an error that tells the user to set the option."""
        found = self.find(*keys)
        if found is None:
            raise self.missing(keys, option)
        return found

    def missing(self, keys: Sequence[str], option: str) -> RlplugError:
        wanted = " or ".join(key for key in keys if key == keys[0] or "." not in key)
        return RlplugError(
            f"{self.name}: no column is named {wanted}. The columns are: {', '.join(self.column_names):.300}. "
            f"Set {self.section}.{option} to one of them."
        )

    def columns_read_by(self, key: str) -> list[str]:
        """The column that a key reads, then any that is spelled like it. The key `a.b` reads the column `a`."""
        return self.spellings(key) or self.spellings(key.partition(".")[0])

    def is_ignored(self, key: str) -> bool:
        return any(folded(name) in (folded(key), folded(key.partition(".")[0])) for name in self.ignored)

    def ignoring(self, *names: str) -> str:
        """The override that says that these columns are not meant for the model, for messages."""
        return f"'{self.section}.ignore_columns=[{','.join([*self.ignored, *names])}]'"

    def is_padded(self, key: str) -> bool:
        """Whether Arrow has padded the objects in a column with nulls."""
        if key not in self._padded:
            self._padded[key] = looks_padded(self.cells(key))
        return self._padded[key]


@lru_cache(maxsize=4096)  # Each row with images asks for its columns' names.
def folded(name: str) -> str:
    """A column's name without what people vary: case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", name).casefold() or name


def words_of(name: str) -> list[str]:
    """The words in a column's name, in lower case: "readingPassage_2" has "reading" and "passage"."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def is_blank(cell: Any) -> bool:
    """Whether a cell holds nothing. A table may write that as text."""
    if isinstance(cell, str):
        return cell.strip() in ("", "[]", "{}")
    if isinstance(cell, list):
        return all(map(is_blank, cell))
    if isinstance(cell, dict):
        return all(map(is_blank, cell.values()))
    return cell is None
