"""Draws docs/report.png from a generated job. Run it with PYTHONPATH=tests."""

import tempfile
from pathlib import Path

from gputrim.common.config.root import Config
from gputrim.common.config.service import Prices
from gputrim.common.report.job import job_report
from gputrim.common.report.pages import job_page
from support.browser import chromium
from support.measured import starved_fine_tune
from support.records import T0

report = job_report(*starved_fine_tune(), Config(prices=Prices(gpu_hour=3)), T0 + 86400)
with tempfile.TemporaryDirectory() as folder, chromium() as browser:
    page = Path(folder, "report.html")
    page.write_text(job_page(report), encoding="utf-8")
    browser.open(page, 1120)
    picture = browser.screenshot(down_to="section:has(.advice)")
Path(__file__).parents[1].joinpath("docs/report.png").write_bytes(picture)
