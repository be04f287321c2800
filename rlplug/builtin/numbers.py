"""Reads numbers in text, however they are spelled."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

_SPELLINGS = str.maketrans("\u2212\u2013\uff0d\uff05\u00a0\u2009\u202f", "---%   ")
"""Minus signs, a percent sign and spaces from beyond ASCII."""
_SUPERSCRIPT = re.compile("\u207b?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_LOWERED = str.maketrans("\u207b\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079", "-0123456789")
_FRACTION_SIGN = re.compile(r"(\d?) ?([\u00bc-\u00be\u2150-\u215e])")
_UNIT_POWER = re.compile(r"(?:(?<=[\d\s{])[cdkm]?m|\b(?:ft|in|yd|mi|s|units?))\s*\}?\s*\^(?:[23]|\{[23]\})(?!\d)")
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
"""The power of ten of each word."""
_SCALE = re.compile("|".join(SCALES), re.IGNORECASE)
_SCALE_IN_LATEX = re.compile(
    rf"(?i)(?:~| ?\\[, ]| )?\\(?:text|mathrm|mbox|textbf)\{{ ?({_SCALE.pattern})s?\b([^{{}}]*)\}}"
)

_NUMBER = re.compile(
    r"""
    (?P<sign> (?<![A-Za-z\d)]) [-+] | \b[Nn]egative[ ] )?
    [$€£¥₹]?
    (?:
        \\[dt]?frac \s* (?P<top> \{-?\d+\} | \d ) \s* (?P<bottom> \{\d+\} | \d )
      | (?P<grouped> [1-9]\d{0,2} (?P<gap>[,_ ]) \d{3} (?:(?P=gap)\d{3})* (?!\d) (?:\.\d+)?
                   | [1-9]\d? (?:,\d\d)+ ,\d{3} (?!\d) (?:\.\d+)? )               # 1,234.5 and the Indian 1,00,000
      | (?P<european> (?<!\d,) (?: [1-9]\d{0,2} (?:\.\d{3})+ | \d+ ) ,\d+ (?!,?\d)    # 2,5 but not 1,2,3
                    | [1-9]\d{0,2} (?:\.\d{3}){2,} (?!\.?\d) )
      | (?P<other> \d+ (?::\d+)+ | \d+ (?:\.\d+){2,}                              # a time, a version,
                 | (?:\d+(?:\.\d+)?)? (?: \^[{(]?-?\d+[})]? | (?:\\sqrt|√) [{(]?\d+[})]? )  # a power, a root,
                 | \d+ (?:\.\d+)? [ ]? (?:\\pi\b|π) | \d+ [ ] \d+/\d+             # a multiple of pi, a mixed number,
                 | \d* \\[dt]?frac (?: \{ (?: [^{}] | \{[^{}]*\} )* \} ){2}       # a fraction of formulas
                 | (?:\\pi|π|\b[a-z]) (?=/\d) )
      | (?P<plain> \d+ (?:\.\d+)? | (?<![A-Za-z\d.]) \.\d+ )
    )
    (?: [eE] (?P<exponent> [-+]?\d{1,4} ) (?!\d)
      | [ ]? (?:\\times|\\cdot|[x*\u00d7·]) [ ]? 10 (?:\^|\*\*) (?P<power> [-+]?\d{1,4} (?!\d) | \{[-+]?\d{1,4}\} ) )?
    (?P<over> (?:/\d+)+ )?
    (?P<scale> (?: (?:\$|\*\*)? [ ] (?i:SCALE) s? \b (?!-) )+ )?
    (?P<percent> [ ]? (?: % | per[ ]?cent\b ) )?
    """.replace("SCALE", _SCALE.pattern),
    re.VERBOSE,
)
_DECORATION = re.compile(
    r"\\[!,; ]|\^\{?\\circ\}?|(?<=-) +|\\(?:text|mathrm|mathbf|textbf|mbox|approx|displaystyle|q?quad)\b"
)
_LEFT_SIDE = re.compile(r"^(?:[A-Za-z]_(?:\w|\{\w+\}) ?|(?:[-+*/\u00d7\u00f7\d$.,() ]|\\(?:times|cdot|div))+)=")
"""A subscripted name or a sum, whose digits are no part of the result."""
_FORMULA = re.compile(r"\\[A-Za-z]|[\^_+!<>≤≥≠±√π]|\d[a-z]\b|[a-z]\d|\b[a-z] ?[-*/] ?\d|\d ?[-*/] ?[a-z]\b|\bnot\b")


@dataclass(frozen=True)
class Number:
    value: Decimal | str
    """What to compare it by. A fraction stays text, as do a time, a power and a code such as 007."""
    percent: bool
    spelling: str


def last_number(text: str) -> Number | None:
    found = list(_NUMBER.finditer(_UNIT_POWER.sub(" ", _normal(text))))
    return _number(found[-1]) if found else None


def as_number(text: str) -> Number | None:
    """The number, if that is all that the text holds."""
    found = _NUMBER.fullmatch(_normal(text).strip())
    return _number(found) if found and not found["other"] else None


def leading_number(text: str) -> tuple[str, str] | None:
    """The number with which the text begins, and the rest."""
    found = _NUMBER.match(text := _normal(text).lstrip())
    return (found[0], text[found.end() :]) if found else None


def stated_number(answer: str) -> Number | None:
    """The one number of an answer that may have words and units. A formula such as 2\\pi or x < 2 states none."""
    text = _DECORATION.sub("", _UNIT_POWER.sub(" ", _LEFT_SIDE.sub("", _normal(answer))))
    found = list(_NUMBER.finditer(text))
    if len(found) != 1:
        return None
    (number,) = found
    # In "x - 5" the dash reads as a sign, so the formula is looked for with it in place.
    rest = text[: number.start()] + "-" * (number["sign"] == "-") + "0" + text[number.end() :]
    return None if _FORMULA.search(rest) else _number(number)


def without_exponents(text: str) -> str:
    """The text with each number such as 2e3 written out, and with ASCII's minus sign."""

    def written_out(found: re.Match[str]) -> str:
        return f"{Decimal(found[0]):f}"

    return re.sub(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b", written_out, text.translate(_SPELLINGS))


def without_scale_words(text: str) -> str:
    """The text with each number such as 5 million written out. One without any keeps its LaTeX as it is."""

    def written_out(found: re.Match[str]) -> str:
        value = _number(found).value
        return f"{value:f}" if found["scale"] and isinstance(value, Decimal) else found[0]

    if not _SCALE.search(text):
        return text
    written = _NUMBER.sub(written_out, normal := _normal(text))
    return text if written == normal else written


def _normal(text: str) -> str:
    """Without what LaTeX and Unicode add to a number's spelling."""
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{found[0].translate(_LOWERED)}}}", text.translate(_SPELLINGS))
    text = _FRACTION_SIGN.sub(_with_slash, text)
    text = _SCALE_IN_LATEX.sub(lambda found: f" {found[1]}" + (found[2].strip() and f" \\text{{{found[2]}}}"), text)
    text = re.sub(r"\{,\}|,\\! ?", ",", text)
    text = re.sub(r"(?<=\d)\\[, ]", " ", text)
    text = re.sub(r"\\text\{ ?%\}", "%", re.sub(r"\\(?=[$%])", "", text))
    return re.sub(r"(?<![A-Za-z\d)])([$€£¥₹])-(?=[\d.])", r"-\1", text)


def _with_slash(found: re.Match[str]) -> str:
    fraction = unicodedata.normalize("NFKC", found[2]).replace("\N{FRACTION SLASH}", "/")
    return f"{found[1]} {fraction}" if found[1] else found[0].replace(found[2], fraction)


def _number(found: re.Match[str]) -> Number:
    sign = "" if found["sign"] in (None, "+") else "-"
    exponent = (found["exponent"] or found["power"] or "").strip("{}")
    if found["top"]:
        digits = f"{found['top'].strip('{}')}/{found['bottom'].strip('{}')}"
    elif found["european"]:
        digits = found["european"].replace(".", "").replace(",", ".")
    else:
        digits = found["other"] or re.sub("[,_ ]", "", found["grouped"] or found["plain"])
    text = (sign + digits).removeprefix("--") + (f"e{exponent}" if exponent else "") + (found["over"] or "")
    is_text = found["other"] or "/" in text or re.match(r"0\d", digits)
    power = sum(SCALES[word.lower()] for word in _SCALE.findall(found["scale"] or ""))
    if power and is_text:
        text = f"({text})e{power}"
    elif power:
        text = f"{Decimal(text).scaleb(power):f}"
    return Number(text if is_text else Decimal(text), bool(found["percent"]), found[0])
