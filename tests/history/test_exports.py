import base64
import csv
import gzip
import io
import json
import re
import time
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gputrim.common.errors import GputrimError
from gputrim.common.replay.attempts import runs_of
from gputrim.slurm_integration.exports.columns import Need
from gputrim.slurm_integration.exports.history import attempts_of
from gputrim.slurm_integration.exports.source import read_file
from gputrim.slurm_integration.exports.times import unix_times
from support.exports import clock, grid, jobstats, parsable, read, row, save, step
from support.shared import shared_file

RECORDED = Path(__file__).parent / "recorded"
ROWS = [
    row(1, SubmitLine="sbatch --wrap zcat a | tee b", gpus=2),
    step("1.batch", JobName="batch"),
    step("1.0", JobName="python"),
    row("2_7", JobName='größe, "groß"', submit=60, Timelimit="UNLIMITED", SubmitLine="sbatch a.sh"),
    row(3, JobName="a|b\nc", submit=120, took=7200, SubmitLine="sbatch --wrap x\n\ny | z"),
    row(4, State="CANCELLED by 7", Start="None", AllocTRES="", Timelimit="Partition_Limit"),
]


def spreadsheet(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(grid(rows))
    return text.getvalue()


def fixed_width(rows):
    header, *cells = [[cell.encode() for cell in line] for line in grid(rows)]
    widths = [max(map(len, column)) + 2 for column in zip(header, *cells, strict=True)]
    lines = [header, [b"-" * width for width in widths], *cells]
    return b"".join(b" ".join(map(bytes.rjust, line, widths)) + b" \n" for line in lines)


def with_dates(pattern):
    def rewrite(found):
        return time.strftime(pattern, time.strptime(found[0], "%Y-%m-%dT%H:%M:%S"))

    return lambda rows: re.sub(r"[\d-]{10}T[\d:]{8}", rewrite, parsable(rows))


FORMS = {
    "sacct -p": lambda rows: parsable(rows, end="|"),
    "tabs": lambda rows: parsable(rows, "\t"),
    "several characters": lambda rows: parsable(rows, "^|^"),
    "unquoted commas": lambda rows: parsable(rows, ","),
    "default table": fixed_width,
    "gzip": lambda rows: gzip.compress(parsable(rows).encode()),
    "windows": lambda rows: "\ufeff" + parsable(rows).replace("\n", "\r\n"),
    "title and blank lines": lambda rows: f"$ sacct -P -o JobID,User,Start\n\n{parsable(rows)}\n\n",
    "lower case": lambda rows: parsable([{k.lower(): v for k, v in r.items()} for r in rows]),
    "cut and spaced headings": lambda rows: (
        parsable(rows)
        .replace("JobID", "Job ID")
        .replace("Timelimit|", "TimelimitR|")
        .replace("1-00:00:00", "1440")
    ),
    "reversed columns": lambda rows: "".join("|".join(line[::-1]) + "\n" for line in grid(rows)),
    "sorted otherwise": lambda rows: parsable([rows[0], *rows[:0:-1]]),
    "csv": spreadsheet,
    "csv, all quoted": lambda rows: spreadsheet(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "step taken for a number": lambda rows: parsable(rows).replace("\n1.0|", "\n1|"),
    "american dates": with_dates("%m/%d/%Y %I:%M %p"),
    "british dates": with_dates("%d/%m/%y %H:%M"),
    "german dates": with_dates("%d.%m.%Y %H:%M:%S"),
    "unix times": with_dates("%s"),
}


def test_a_plain_export(tmp_path):
    attempts = read(tmp_path, ROWS)
    assert attempts.table.select("label", "name", "gpus", "runtime_s", "time_limit_s").rows() == [
        ("1", "train", 2, 3600, 86400),
        ("2_7", 'größe, "groß"', 1, 3600, None),
        ("3", "a|b\nc", 1, 7200, 86400),
    ]
    assert attempts.table["command"][:2].to_list() == ["zcat a | tee b", "a.sh"]
    assert (attempts.never_ran, attempts.warnings) == (1, [])


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(tmp_path, form):
    plain, other = read(tmp_path, ROWS), read(tmp_path, FORMS[form](ROWS))
    assert other.table.drop("command").rows() == plain.table.drop("command").rows()
    assert (other.never_ran, other.warnings) == (1, [])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(name=st.text('ab|\n" ,', max_size=8), line=st.text("ab|\n\" '", max_size=30))
def test_no_text_loses_or_changes_a_job(tmp_path_factory, name, line):
    rows = [row(id, JobName=f"n{name}", SubmitLine=f"sbatch {line}") for id in (1, 2)]
    attempts = read(tmp_path_factory.mktemp("texts"), rows)
    assert attempts.table.select("id", "gpus", "runtime_s").rows() == [
        ("1", 1, 3600),
        ("2", 1, 3600),
    ]
    assert attempts.warnings == []


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    form=st.sampled_from(["default table", "csv", "csv, all quoted", "tabs", "unix times"]),
    name=st.text("aß训 ,;'", max_size=8),
    submit=st.integers(0, 10**8),
    took=st.integers(1, 10**6),
)
def test_any_job_reads_the_same_in_other_forms(tmp_path_factory, form, name, submit, took):
    rows = [row(1), row(2, JobName=f"n{name}n", submit=submit, took=took, ElapsedRaw=str(took))]
    rows[0]["ElapsedRaw"] = "3600"
    attempts = read(tmp_path_factory.mktemp("forms"), FORMS[form](rows))
    assert attempts.table.select("name", "runtime_s").row(1) == (f"n{name}n", took)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    at=st.integers(10**9, 4 * 10**9),
    pattern=st.sampled_from(
        ["%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M:%S", "%Y/%m/%d %I:%M:%S %p", "%Y-%m-%dT%H:%M:%S%z"]
    ),
    zone=st.sampled_from(
        ["UTC0", "EST5EDT,M3.2.0,M11.1.0", "IST-5:30", "NZST-12NZDT,M9.5.0,M4.1.0"]
    ),
)
def test_any_time_is_read_back_in_any_zone(at, pattern, zone):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", zone)
        time.tzset()
        text = time.strftime(pattern, time.localtime(at))
        [found] = unix_times({"Start": pl.Series([text])})["Start"]
        again = time.strftime(pattern, time.localtime(found))  # one hour a year comes twice
    time.tzset()
    assert again == text


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)


def damage(value, data):
    """Replaces one part of a JSON value."""
    if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value[key] = damage(value[key], data)
    return value


@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data(), part=st.sampled_from(["time", "tres", "state", "steps", "array", "job_id"]))
def test_a_damaged_json_job_costs_no_other(tmp_path_factory, data, part):
    recorded = json.loads(gzip.decompress((RECORDED / "sacct-25.11.json.gz").read_bytes()))
    victim, *others = [job for job in recorded["jobs"] if job["steps"]][:4]
    victim[part] = damage(victim[part], data)
    attempts = read(tmp_path_factory.mktemp("json"), json.dumps({"jobs": [victim, *others]}))
    assert {str(job["job_id"]) for job in others} <= set(attempts.table["id"])


@pytest.mark.parametrize("busy", [[], "high", 10**400])
def test_a_jobstats_figure_that_is_no_number_is_damage(tmp_path, busy):
    attempts = read(tmp_path, [row(1, AdminComment=jobstats(busy))])
    assert (len(attempts.table), attempts.damaged_summaries) == (1, 1)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data())
def test_a_damaged_jobstats_summary_costs_no_job(tmp_path_factory, data):
    summary = json.loads(gzip.decompress(base64.b64decode(jobstats(50).removeprefix("JS1:"))))
    packed = base64.b64encode(gzip.compress(json.dumps(damage(summary, data)).encode())).decode()
    rows = [row(1, AdminComment=f"JS1:{packed}"), row(2, AdminComment=jobstats(50))]
    attempts = read(tmp_path_factory.mktemp("jobstats"), rows)
    assert attempts.table["cards"][1][0]["mean_busy"] == 0.5


@settings(max_examples=25, deadline=None, derandomize=True)
@given(data=st.data(), form=st.sampled_from(["sacct -p", "default table", "csv", "british dates"]))
def test_a_damaged_file_is_read_or_refused_in_words(tmp_path_factory, data, form):
    content = FORMS[form](ROWS)
    content = content if isinstance(content, bytes) else content.encode()
    at = data.draw(st.integers(0, len(content)))
    noise = data.draw(st.binary(max_size=4) | st.sampled_from([b"\n", b"|", b'"', b"9" * 30]))
    damaged = content[:at] + noise + content[at + data.draw(st.integers(0, 60)) :]
    try:
        assert len(read(tmp_path_factory.mktemp("damage"), damaged).table) <= len(ROWS)
    except GputrimError as error:
        assert str(error)


@pytest.mark.parametrize(("version", "jobs"), [("22.05", 23), ("25.11", 26)])
def test_recorded_text_and_json_agree(version, jobs):
    text, from_json = (
        attempts_of(read_file(RECORDED / f"sacct-{version}.{kind}"), [])
        for kind in ("txt", "json.gz")
    )
    assert (
        (len(text.table), text.never_ran)
        == (len(from_json.table), from_json.never_ran)
        == (jobs, 7)
    )

    def ended(attempts):
        table = attempts.table.drop_nulls("ended_at")
        return sorted(table.select("id", "user", "gpus", "shards", "runtime_s").rows())

    assert ended(text) == ended(from_json)


def test_a_real_sites_export(tmp_path):
    header = (
        "jobid|jobidraw|cluster|partition|qos|account|group|gid|user|uid|submit|eligible|start|end"
        "|elapsed|exitcode|state|nnodes|ncpus|reqcpus|reqmem|reqtres|alloctres|timelimit|nodelist"
        "|jobname\n"
    )
    rows = gzip.decompress(shared_file("sacct/xdmod_pozidriv.psv.gz").read_bytes())
    attempts = read(tmp_path, header.encode() + rows)
    accounted = len(attempts.table) + attempts.never_ran + attempts.repeats + len(attempts.problems)
    assert (accounted, attempts.problems) == (11_704, [])


def test_requeues_and_reused_ids_count_and_overlapping_exports_do_not(tmp_path):
    rows = [
        row(101, took=5 * 3600, State="REQUEUED"),
        row(101, submit=6 * 3600, took=2 * 3600),
        row(101, submit=300 * 86400, User="bob"),
    ]
    still_running = rows[2] | {"State": "RUNNING", "End": "Unknown"}
    attempts = read(tmp_path, parsable(rows[1:]) + parsable([*rows[:2], still_running]))
    assert attempts.table.select("user", "runtime_s").rows() == [
        ("alice", 5 * 3600),
        ("alice", 2 * 3600),
        ("bob", 3600),
    ]
    assert attempts.repeats == 2


def test_each_broken_row_is_named(tmp_path):
    good = [row(id, SubmitLine="sbatch a.sh") for id in range(10, 16)]
    bad = [row(1, Start="yesterday"), row(2, State="DONE"), row(3, took=-5)]
    attempts = read(tmp_path, parsable(bad + good) + "4|alice|phys")
    assert attempts.problems == [
        "line 2: Start cannot be 'yesterday'",
        "line 3: State cannot be 'DONE'",
        "line 4: End is before Start",
        "line 11: it has 3 cells where the header has 11",
    ]
    assert len(attempts.table) == 6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header line"),
        (parsable(ROWS).encode("utf-16"), "not UTF-8"),
        (gzip.compress(parsable(ROWS).encode())[:-20], "damaged gzip"),
        ('{"jobs": [', "not valid JSON"),
        ('{"jobs": [{"job_id": 1}]}', "job record 1: it has no 'time'"),
        ("JobID|Start\n", r"lacks the columns End \(or ElapsedRaw.*; AllocTRES"),
        ([row(1, AllocTRES="billing=8+")], "AllocTRES is cut short on line 2"),
        ([row(1, Submit="1/2/2027 10:00")], "cannot tell the day from the month"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, content, message):
    with pytest.raises(GputrimError, match=message):
        read(tmp_path, content, Need.GPUS)


def test_summer_time_adds_no_hour(tmp_path):
    rows = [row(1, End=clock(7200), ElapsedRaw="3600")]
    (run,) = runs_of(read(tmp_path, rows).table)
    assert run.job.runtime_s == 3600


def test_slurms_peaks_are_for_one_card_and_zero_needs_a_witness(tmp_path):
    def job(id, used, **cells):
        return [row(id, **cells), step(f"{id}.batch", TRESUsageInMax=used, **cells)]

    silent = "cpu=00:00:01,gres/gpumem=0,gres/gpuutil=0"
    rows = [
        *job(1, "gres/gpumem=160G,gres/gpuutil=396,mem=2048K", gpus=4),
        *job(2, silent),
        *job(3, silent, AllocTRES="gres/gpu:1g.10gb=1,gres/gpu=1"),
        *job(4, silent, took=20),
        *job(5, "gres/gpumem=16777215T,gres/gpuutil=18446744073709551615"),
    ]
    table = read(tmp_path, rows).table
    assert table.select("peak_busy", "peak_gpu_memory_mib").rows() == [
        (pytest.approx(0.99), 40 * 1024),
        (0, 0),
        *[(None, None)] * 3,
    ]
    assert table["peak_host_memory_mib"][0] == 2
    assert read(tmp_path, job(2, silent)).table["peak_busy"][0] is None


def test_steps_go_to_their_own_attempt(tmp_path):
    rows = [
        row(1, State="REQUEUED"),
        row(1, submit=9000),
        step("1.batch", submit=9000, TRESUsageInMax="gres/gpumem=2G"),
        step("1.batch", TRESUsageInMax="gres/gpumem=1G"),
    ]
    assert read(tmp_path, rows).table["peak_gpu_memory_mib"].to_list() == [1024, 2048]


def test_jobstats_summaries(tmp_path):
    comments = [jobstats(90, 0), "JS1:Short", jobstats(50)[:40], jobstats(None)]
    attempts = read(tmp_path, [row(id, gpus=2, AdminComment=c) for id, c in enumerate(comments)])
    whole, short, cut, mig = (run.usage for run in runs_of(attempts.table))
    assert [(gpu.mean_busy, gpu.peak_memory_mib) for gpu in whole.gpus] == [(0.9, 6144), (0, 0)]
    assert (whole.mean_cpu_cores, whole.peak_host_memory_mib) == (1, 12 * 1024)
    assert (short, cut, mig.mean_busy, attempts.damaged_summaries) == (None, None, None, 1)


def test_slurms_own_options_do_not_tell_workloads_apart(tmp_path):
    lines = [
        "sbatch -d afterok:1 --parsable -o a.log job.sh --batch 8",
        "/usr/bin/sbatch --dependency=afterok:2 -t60 --hold job.sh --batch 8",
        "sbatch job.sh --batch 64",
    ]
    path = save(tmp_path, [row(id, SubmitLine=line) for id, line in enumerate(lines)])
    one, two, larger = (run.job.workload for run in runs_of(attempts_of(read_file(path), []).table))
    assert one == two
    assert (larger.key != one.key, larger.family) == (True, one.family)
