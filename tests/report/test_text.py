import pytest

from gputrim.common.report.text import csv_cell, printable


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("\x1b[2Jgone", r"\x1b[2Jgone"),
        ("two\nlines\r", r"two\nlines\r"),
        ("\x9b31m", r"\x9b31m"),
        ("abc\u202edef", r"abc\u202edef"),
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
