import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.report.text import csv_cell, printable


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("\x1b[2Jgone", r"\x1b[2Jgone"),
        ("two\nlines\r", r"two\nlines\r"),
        ("\x9b31m", r"\x9b31m"),
        ("abc\u202edef", r"abc\u202edef"),
        ("abc\u200fdef", r"abc\u200fdef"),
        ("caf\udce9", r"caf\udce9"),
        ("训练 café 👩\u200d🔬", "训练 café 👩\u200d🔬"),
    ],
)
def test_a_terminal_is_given_nothing_to_obey(typed, shown):
    assert printable(typed) == shown


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\uff1d1"])
def test_a_formula_becomes_text(formula):
    assert csv_cell(formula) == f"'{formula}"


def test_other_cells_are_left_alone():
    assert csv_cell("resnet-50 a=b") == "resnet-50 a=b"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text(st.characters() | st.characters(categories=["Cc", "Cs", "Zl", "Zp"])))
def test_any_text_becomes_one_line_that_can_be_written(text):
    shown = printable(text)
    assert {"Cc", "Cs", "Zl", "Zp"}.isdisjoint(map(unicodedata.category, shown))
    assert printable(shown) == shown
