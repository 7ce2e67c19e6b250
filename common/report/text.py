"""Users' text, kept as text wherever it is shown. (Jinja2 escapes it in HTML.)"""

import re
from collections.abc import Sequence

# Control codes, line separators, the marks that reorder text, and the lone surrogates that
# stand for bytes that were not UTF-8.
_ACTIVE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# Spreadsheets also take the full-width forms of = + - @ as the start of a formula.
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_MOST_NAMED = 8


def printable(text: str) -> str:
    r"""One line that a terminal shows and does not obey: an escape code reads `\x1b`."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def csv_cell(text: str) -> str:
    """Text that a spreadsheet does not run. The csv module still has to quote it."""
    shown = printable(text)
    return f"'{shown}" if shown.lstrip().startswith(_FORMULA_SIGNS) else shown


def first_few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
