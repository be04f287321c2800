"""Reads CSV and TSV as spreadsheets save them, and as people type and join them."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from rlplug.interfaces.errors import RlplugError
from rlplug.toolkit.typed_rows import check_distinct

logger = logging.getLogger(__name__)
MAX_TITLE_LINES = 20
Record: TypeAlias = tuple[list[str], int]
"""A row's cells, and the index of the line that follows it."""
_EXCEL_HINT = re.compile(r"\Asep=.$", re.MULTILINE)


def table_rows(
    text: str, name: str, tabs: bool, header_names: Collection[str], verbatim: bool
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with its line number. With `verbatim`, it is read by the `csv` module's rules and no others."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines, delimiters = io.StringIO(_EXCEL_HINT.sub("", text)).readlines(), "\t,;" if tabs else ",;\t"
    start = 0 if verbatim else _header_line(lines, delimiters, header_names)
    first = next((lines[index].strip("\n").lstrip() for index in range(start, len(lines)) if lines[index].strip()), "")
    table = _Table(name, lines, max(delimiters, key=first.count), verbatim)
    header: list[str] = []
    folded: list[str] = []
    for number, cells in table.records(start):
        if not header:
            header = [cell.strip() for cell in cells]
            check_distinct(header, f"{name}, line {number}")
            folded, table.width = list(map(_folded, header)), _width(header)
            table.look_for_spaces(number - 1)
            table.look_for_stray_quotes(number)
        elif not verbatim and _folded(cells[0]) in folded and _is_header(cells, folded):
            header = _header_again(cells, header, f"{name}, line {number}")
            folded, table.width = list(map(_folded, header)), _width(header)
        elif not verbatim and "sep=" in cells[0] and _EXCEL_HINT.match(lines[number - 1].lstrip("\ufeff")):
            continue
        elif table.fits(cells):
            columns = dict(zip(header, cells, strict=False))
            columns.pop("", None)  # Such as pandas' index.
            yield number, columns
        else:
            raise RlplugError(
                f"{name}, line {number}: {len(cells)} cells, but the header has {table.width} ({first[:60]!r}). "
                f"Put the header first, and quote cells that hold {table.delimiter!r}."
            )


@dataclass
class _Table:
    name: str
    lines: list[str]
    delimiter: str
    verbatim: bool
    width: int = 0
    """The header's, once that has been read."""
    _spaced: bool = field(default=False, init=False)
    _stray_quotes: bool = field(default=False, init=False)

    def records(self, start: int) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row that is not blank, with its line number."""
        while start < len(self.lines):
            try:
                cells, end = self._quoted(start) if '"' in self.lines[start] else (self._unquoted(start), start + 1)
            except csv.Error as error:
                raise RlplugError(
                    f"{self.name}, line {start + 1}: {error}. Close each quoted cell, and double a quote inside one."
                ) from error
            if "".join(cells).strip():
                yield start + 1, cells
            start = end

    def fits(self, cells: list[str]) -> bool:
        return len(cells) == self.width or not self.width or (len(cells) > self.width >= _width(cells))

    def look_for_spaces(self, header: int) -> None:
        """A header typed as `prompt, completion` shows that the spaces belong to the delimiters, not to the cells."""
        later = self._as_written(header)[1 : self.width]
        if later and self.delimiter != "\t" and not self.verbatim:
            self._spaced = all(cell.startswith(" ") for cell in later)

    def look_for_stray_quotes(self, start: int) -> None:
        """Spreadsheets quote a TSV's cells. Scripts and people often do not, and then a quote is part of the text."""
        if self.delimiter != "\t" or self.verbatim:
            return
        while start < len(self.lines):
            record = self._fitting(start) or self._fitting(start, True) if '"' in self.lines[start] else ([], start + 1)
            if record is None:
                self._stray_quotes = self.fits(self._as_written(start))
                if self._stray_quotes:
                    logger.info("%s, line %d: a quote opens no cell, so quotes are read as text.", self.name, start + 1)
                return
            start = record[1]

    def _unquoted(self, index: int) -> list[str]:
        cells = self._as_written(index)
        return [cell.lstrip(" ") for cell in cells] if self._spaced else cells

    def _quoted(self, start: int) -> Record:
        if self.verbatim:
            return self._parse(start)
        if self._spaced and (spaced := self._fitting(start, after_spaces=True)):
            return spaced
        record = self._fitting(start)
        # Where quotes are text, a cell counts as quoted only if it has to be: for a tab, a line break or a quote.
        if self._stray_quotes and self.fits(written := self._as_written(start)):
            needs_quotes = record and (record[1] > start + 1 or '""' in self.lines[start])
            return record if record and needs_quotes else (written, start + 1)
        if record is None:
            return self._fitting(start, after_spaces=True) or self._parse(start)
        if ' "' in "".join(record[0]):
            spaced = self._fitting(start, after_spaces=True)
            if spaced and list(map(str.lstrip, spaced[0])) != list(map(str.lstrip, record[0])):
                return spaced
        return record

    def _fitting(self, start: int, after_spaces: bool = False) -> Record | None:
        """None unless its quotes are well formed, and give as many cells as the header has."""
        try:
            cells, end = self._parse(start, after_spaces)
        except csv.Error:
            return None
        # CSV's standard lets a cell span any lines. Elsewhere, lines that are whole rows each are taken as such.
        if end > start + 1 and self.width > 1 and (after_spaces or self.delimiter == "\t"):
            spanned = [self._as_written(index) for index in range(start, end) if self.lines[index].strip()]
            # A cell's last line is no row merely because a delimiter ends it.
            is_padded = _width(spanned[-1]) == 1 and len(spanned[0]) < len(cells)
            if not is_padded and all(self.fits(row) and row[0] for row in spanned):
                return None
        return (cells, end) if self.fits(cells) else None

    def _parse(self, start: int, after_spaces: bool = False) -> Record:
        lines = map(self.lines.__getitem__, range(start, len(self.lines)))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=after_spaces, strict=True)
        return next(reader), start + reader.line_num

    def _as_written(self, index: int) -> list[str]:
        return self.lines[index].removesuffix("\n").split(self.delimiter)


def _header_line(lines: list[str], delimiters: str, header_names: Collection[str]) -> int:
    """The index of the first line that names expected columns. The lines above it are a title."""
    known, widest = set(map(_folded, header_names)), 0
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        written = next(csv.reader([line], delimiter=max(delimiters, key=line.count)), [])
        cells = [name for cell in written if (name := _folded(cell))]
        # One such name is not enough below a line that is as wide: that may be the header, and this a row's label.
        if (matches := sum(cell in known for cell in cells)) and (matches >= min(2, len(cells)) or len(cells) > widest):
            return index
        widest = max(widest, len(cells))
    return 0


def _is_header(cells: list[str], folded: list[str]) -> bool:
    return sorted(filter(None, map(_folded, cells))) == sorted(filter(None, folded))


def _header_again(cells: list[str], header: list[str], place: str) -> list[str]:
    """In files that were joined, each part has its own header, whose columns may be in another order."""
    order, width = list(map(_folded, cells)), _width(header)
    if order[:width] == list(map(_folded, header[:width])):
        return header
    logger.warning("%s is the header again, in another order. The rows below it are read in that order.", place)
    spellings = {_folded(column): column for column in header}
    return [spellings.get(column, "") for column in order]


def _folded(cell: str) -> str:
    return cell.strip().strip('\ufeff" ').casefold()


def _width(cells: list[str]) -> int:
    """Without the blank cells that a spreadsheet adds on the right."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)
