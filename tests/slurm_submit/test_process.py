"""The real submit process under a real service. Only Slurm's answers are scripted."""

import os
import socket
from contextlib import contextmanager

from sqlalchemy.exc import OperationalError

from gputrim.sandbox.waiting import wait_for
from gputrim.slurm_integration.marker import read_marker
from gputrim.slurm_integration.submit import feature
from gputrim.slurm_integration.submit.wire import MAX_REQUEST_BYTES, socket_path
from support.records import node
from support.service import ScriptedScheduler, config_in, running_service
from support.submissions import fields, limits, rules


@contextmanager
def serving(tmp_path, monkeypatch, *, slurm_uid, mode="enforce"):
    monkeypatch.setattr(feature, "read_rules", lambda _: rules(SlurmUser=f"slurm({slurm_uid})"))
    monkeypatch.setattr(feature, "read_limits", lambda *_: limits())
    config = config_in(tmp_path, mode=mode, slurm={"submit_timeout_s": 5})
    scheduler = ScriptedScheduler(nodes=(node(),))
    with running_service(config, scheduler, [feature.SubmitFeature]) as service:
        wait_for("the submit process", socket_path(config).exists)
        yield service


def send(service, data):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(socket_path(service.config)))
        try:
            connection.sendall(data)
            return connection.makefile().readline()
        except ConnectionError:
            return ""


def submit(service):
    pairs = fields(script="#GPUTRIM gpu-memory=6G").items()
    body = "\0".join(part for pair in pairs for part in pair).encode()
    reply = send(service, b"%d\n%b" % (len(body), body)).rstrip("\n")
    return dict(edit.split("=", 1) for edit in reply.split("\t") if edit)


def is_stored(service, edits):
    return service.store.journal.submissions([read_marker(edits["marker"]).ticket])


def test_only_slurms_user_is_answered(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch, slurm_uid=os.getuid() + 1) as service:
        assert submit(service) == {}


def test_nonsense_costs_only_itself_and_observed_jobs_are_stored_too(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch, slurm_uid=os.getuid(), mode="observe") as service:
        for nonsense in (b"hello\n", b"3\n\xff\xfe\xfd", b"%d\n" % (MAX_REQUEST_BYTES + 1)):
            assert send(service, nonsense) == ""
        edits = submit(service)
        wait_for("the submission to be stored", lambda: is_stored(service, edits))


def test_a_full_store_stops_trimming_and_loses_no_decision(tmp_path, monkeypatch):
    def full(_):
        raise OperationalError("INSERT", {}, OSError("database or disk is full"))

    with serving(tmp_path, monkeypatch, slurm_uid=os.getuid()) as service:
        with monkeypatch.context() as patch:
            patch.setattr(service.store.journal, "record", full)
            first = submit(service)
            assert first["tres_per_node"] == "gres/shard:7"
            wait_for("trimming to stop", lambda: "tres_per_node" not in submit(service))
        wait_for("the first decision to be stored", lambda: is_stored(service, first))
        wait_for("trimming to resume", lambda: "tres_per_node" in submit(service))
