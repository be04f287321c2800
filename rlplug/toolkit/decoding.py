"""Turns a file's bytes into text: UTF-8, or what Excel saves, which is UTF-16 or Windows-1252."""

import codecs
import re
from contextlib import suppress

from rlplug.interfaces.errors import RlplugError

_TYPOGRAPHY = re.compile(
    r"""(?: (?<=\w)\u2019(?=(?:s|t|re|ve|ll|d|m)\b) | (?<=[a-z]{3}s)\u2019  # Apostrophes.
          | (?<![a-z])[\u2018“°µ] | [”…²³](?![a-z])                         # Before or after a word.
          | (?<![a-z])[\u00d7÷±½¼¾£¢€§•](?![a-z])                           # Apart from words.
          | (?<!\b[a-z])[\u2013—\xa0](?![a-z]\b)                            # Between words.
        )(?<![^\x00-\x7f].)(?![^\x00-\x7f])""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
"""Quotation marks, dashes and signs, in their usual places. They belong to no language, and only mislead chardet."""
_UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80")
"""Left by a part in UTF-8, in a file that was joined from both."""


def is_utf16(data: bytes) -> bool:
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]


def decoded(data: bytes, name: str, first_line: int = 1) -> str:
    """The text. Any other code page is refused, and so is a file that chardet cannot tell from one."""
    is_wide = is_utf16(data)
    if not is_wide:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    import chardet

    sample = data if is_wide else _words_beyond_ascii(data)
    encoding = chardet.detect(sample, max_bytes=len(sample))["encoding"]
    with suppress(UnicodeDecodeError):
        if encoding and is_wide and encoding.lower().startswith("utf-16"):
            return data.decode(encoding)
        # Many code pages agree on these words, and chardet names any one of them.
        is_western = encoding and not is_wide and sample.decode(encoding) == sample.decode("cp1252")
        if is_western and not _UTF8_LETTER.search(data):
            return data.decode("cp1252")
    first_bad_line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + first_line
    raise RlplugError(
        f"{name}, line {first_bad_line}: the text is not UTF-8, nor plainly UTF-16 or Windows-1252"
        f"{f' (it may be {encoding})' if encoding else ''}. Save the file as UTF-8, or in Excel as xlsx."
    )


def _words_beyond_ascii(data: bytes) -> bytes:
    """What chardet should judge. It goes by language, so it takes a mostly English file for whatever English is in."""
    lines = b"\n".join(line for line in data.splitlines() if not line.isascii())
    text = _TYPOGRAPHY.sub(" ", lines.decode("cp1252", "surrogateescape"))
    words = [word for word in re.split(r'[ \t\n",;]', text) if not word.isascii()]
    return f" {' '.join(words)} ".encode("cp1252", "surrogateescape")
