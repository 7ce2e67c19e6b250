"""The pages, as Chromium lays them out."""

import pytest

from gputrim.common.config.root import Config
from gputrim.common.records.runs import Run
from gputrim.common.report.job import job_report
from gputrim.common.report.pages import job_page, usage_page
from gputrim.common.report.usage import GroupBy, UsageQuery
from gputrim.common.store.reports import read_usage
from gputrim.common.store.store import Store
from support.browser import chromium
from support.measured import Stretch, measured, starved_fine_tune
from support.records import T0, job, run
from support.service import config_in

MARKUP = "</title><script>document.title='ran'</script><img src=x>\"'&amp;{{7*7}}" + "w" * 90
NOW = T0 + 86400


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser, tmp_path):
    def visit(page, width=1200):
        path = tmp_path / "page.html"
        path.write_text(page, encoding="utf-8")
        browser.open(path, width)
        assert browser.requested == [path.as_uri()]
        assert browser.evaluate("document.querySelectorAll('script, img').length") == 0
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        return browser.evaluate("document.body.innerText")

    return visit


@pytest.mark.parametrize("width", [1200, 360])
def test_the_layers_share_one_time_axis(visit, browser, width):
    text = visit(job_page(job_report(*starved_fine_tune(), Config(), NOW)), width)
    for expected in (
        "Starved by input",
        "simulated GPUs",
        "never used",
        "sbatch --gres=gpu:h100:2",
    ):
        assert expected in text
    clipped = "[...document.querySelectorAll('.scroll')].some(e => e.scrollWidth > e.clientWidth)"
    assert not browser.evaluate(clipped)
    edges = browser.evaluate(
        "[...document.querySelectorAll('svg, .axis')].map(e => e.getBoundingClientRect())"
        ".map(box => [box.left, box.width])"
    )
    assert len(edges) == 11
    assert all(edge == edges[0] for edge in edges)
    assert edges[0][1] > 0.7 * width
    first_work = browser.evaluate("document.querySelector('rect.working').x.baseVal.value")
    assert first_work == pytest.approx(1000 * 34 / 367, abs=12)


@pytest.mark.parametrize("width", [1200, 360])
def test_users_text_stays_text_in_a_job(visit, browser, width):
    counted = Stretch(10, [{"busy": 0.5}], {"work_per_s": {MARKUP: 1}})
    names = {"name": MARKUP + "\u202e", "label": MARKUP, "user": MARKUP}
    report = job_report(*measured(counted, **names), Config(), NOW, others=[run(label=MARKUP)])
    visit(job_page(report), width)
    assert browser.evaluate("document.querySelector('#name').textContent") == MARKUP + r"\u202e"


@pytest.mark.parametrize("width", [1200, 360])
def test_users_text_stays_text_in_usage(visit, browser, tmp_path, width):
    config = config_in(tmp_path)
    store = Store.open(config)
    store.save_runs(
        [run("1", name=MARKUP, qos=MARKUP, runtime_s=3600), Run(run("2", user="bob").job)]
    )
    report = read_usage(store, config, UsageQuery(by=GroupBy.WORKLOAD, since=0, until=NOW))
    store.close()
    assert "1.60 USD wasted" in visit(usage_page(report), width)
    first = browser.evaluate("document.querySelector('#rows tbody th').textContent")
    assert first == f"alice: {MARKUP[:100]}"


@pytest.mark.parametrize(
    ("bare", "expected"),
    [
        (Run(job()), "Pending for 1d"),
        (Run(run().job), "No agent has measured it"),
        (run(runtime_s=0), "Completed after 0s"),
    ],
)
def test_a_job_with_little_to_show_still_has_a_page(visit, bare, expected):
    assert expected in visit(job_page(job_report(bare, None, Config(), NOW)))


def test_a_gap_in_the_samples_is_a_gap_in_the_chart(visit, browser):
    working = Stretch(20, [{"busy": 0.8}])
    visit(job_page(job_report(*measured(working, Stretch(20, None), working), Config(), NOW)))
    filled = "document.querySelector('path.effective').isPointInFill(new DOMPoint({}, 50))"
    assert [browser.evaluate(filled.format(x)) for x in (200, 500, 800)] == [True, False, True]
