"""Reports as single HTML files that hold no script and load nothing."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from gputrim.common.decide.rightsize import describe
from gputrim.common.report import wording
from gputrim.common.report.charts import TimeAxis, highest
from gputrim.common.report.diagnosis import evidence_phrases
from gputrim.common.report.job import JobReport
from gputrim.common.report.text import printable
from gputrim.common.report.usage import UsageReport


def job_page(report: JobReport) -> str:
    layers = report.layers
    axis = TimeAxis(layers.step_s, report.runtime_s) if layers and report.runtime_s else None
    evidence = evidence_phrases(report.diagnosis)
    return _pages().get_template("job.html").render(report=report, axis=axis, evidence=evidence)


def usage_page(report: UsageReport) -> str:
    return _pages().get_template("usage.html").render(report=report)


@cache
def _pages() -> Environment:
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals |= {"words": wording, "highest": highest, "describe": describe}
    return pages


def _as_text(value: object) -> object:
    """Escaping leaves the marks that reorder the text around them."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
