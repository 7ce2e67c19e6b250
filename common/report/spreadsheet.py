"""Usage as CSV: a row for each group and no total, so that columns can be summed."""

import csv
from dataclasses import fields
from typing import TextIO

from gputrim.common.report.hours import Hours
from gputrim.common.report.text import csv_cell
from gputrim.common.report.usage import UsageReport

_OF_ROW = ("runs", "mean_wait_s", "unallocated_gpu_hours")
_OF_HOURS = tuple(field.name for field in fields(Hours))


def write_csv(report: UsageReport, file: TextIO) -> None:
    """A figure that was not measured is an empty cell."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([report.query.by.replace("-", "_"), *_OF_ROW, *_OF_HOURS, "currency"])
    currency = csv_cell(report.currency)
    for row in filter(None, (*report.rows, report.rest)):
        figures = [getattr(row, name) for name in _OF_ROW]
        figures += [getattr(row.hours, name) for name in _OF_HOURS]
        rounded = (None if figure is None else round(figure, 6) for figure in figures)
        writer.writerow([csv_cell(row.name), *rounded, currency])
