from dataclasses import replace

import pytest

from gputrim.slurm_integration.marker import Cause, Marker, Miss, Stage, read_marker, write_marker

TRIMMED = Marker(stage=Stage.TRIMMED, ticket="ab12", asked="gpu:1,tmp:5", given="shard:8,tmp:5")


def test_it_is_replaced_in_place_and_the_sites_text_survives():
    rerun = replace(TRIMMED, stage=Stage.RERUN, miss=Miss(Cause.TIMEOUT, 17), time_limit_min=9)

    comment = write_marker(write_marker('{"site": 1}', TRIMMED) + " later", rerun)

    assert comment == f'{{"site": 1}} later {rerun}'
    assert read_marker(comment) == rerun


def test_fields_of_a_later_release_are_skipped():
    assert read_marker(f"{TRIMMED};colour=blue") == TRIMMED


@pytest.mark.parametrize(
    "comment", ["(null)", "gputrim:trimmed;asked=gpu:1", f"{TRIMMED};minutes=x"]
)
def test_what_is_no_marker_reads_as_none(comment):
    assert read_marker(comment) is None


def test_it_holds_only_while_the_job_has_what_it_was_given():
    assert TRIMMED.trims("gres/tmp:5,gres/shard:8")
    assert replace(TRIMMED, given="shard:8,nvme").trims("gres/shard:8,gres/nvme:1")
    assert not TRIMMED.trims("gres/shard:16,gres/tmp:5")
