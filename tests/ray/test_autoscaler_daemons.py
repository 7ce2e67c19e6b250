"""The commands that `gputrim ray config` adds, each run in a new shell as `ray up` runs them."""

import json
import subprocess

import psutil
import yaml

from gputrim.ray_integration.autoscaler.cluster_file import read_cluster
from gputrim.ray_integration.autoscaler.convert import converted
from gputrim.ray_integration.hook_path import HOOK_DIR
from gputrim.sandbox.ports import free_port
from gputrim.sandbox.ray_cluster import RayCluster, RayNode
from gputrim.sandbox.waiting import wait_for
from support.autoscaling import cluster_file, node_type

STOP = "python -m gputrim.ray_integration.autoscaler.daemons stop"


def command_of(process):
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def daemons(home):
    pid_file = home / ".gputrim/supervisor.pid"
    supervisor = psutil.Process(
        int(wait_for("its pid", lambda: pid_file.exists() and pid_file.read_text()))
    )
    commands = {child: command_of(child) for child in supervisor.children()}
    return {words[3]: child for child, words in commands.items() if words[1:2] == ["-c"]}


def test_the_service_and_agents_start_with_the_cluster_and_can_be_switched_off(tmp_path_factory):
    head, worker, node = tmp_path_factory.mktemp("h"), tmp_path_factory.mktemp("w"), RayNode()
    with RayCluster([node], hooked=False) as cluster:

        def shell(home, command, check=True):
            environment = cluster.environment | {"HOME": str(home), "RAY_HEAD_IP": "127.0.0.1"}
            environment["RAY_AUTH_TOKEN"] = cluster.token
            del environment["GPUTRIM_CONFIG"]
            script = f"touch ~/.bashrc && . ~/.bashrc && ({command})"
            done = subprocess.run(
                ["bash", "-c", script], env=environment, capture_output=True, text=True, timeout=200
            )
            assert not check or not (done.returncode or "failed" in done.stdout), done.stderr
            return done.stdout

        joining = f"ray start --address=$RAY_HEAD_IP:{cluster.address.rpartition(':')[2]}"
        path = cluster_file(head, {"gpu": node_type(2)}, worker_start_ray_commands=[joining])
        written = yaml.safe_load(converted(read_cluster(path), str(head)))
        written["provider"]["gputrim"]["config"] |= {
            "service": {"port": free_port(), "interval_s": 1},
            "agent": {"source": "simulated", "simulated_gpus_dir": str(cluster.cards_dir(node))},
        }
        (head / "ray_bootstrap_config.yaml").write_text(json.dumps(written))
        try:
            for home, key in ((head, "head"), (worker, "worker")):
                for command in written[f"{key}_start_ray_commands"]:
                    if "gputrim" in command:  # Ray itself is already up
                        shell(home, command)

            # From the worker, this takes the head's address, which the head shared.
            wait_for("the service", lambda: shell(worker, "gputrim top --json", check=False))
            assert str(HOOK_DIR) in shell(worker, "echo $PYTHONPATH")
            wait_for("both on the head", lambda: daemons(head).keys() == {"serve", "agent"})
            agent = wait_for("the agent", lambda: daemons(worker).get("agent"))
            agent.kill()
            wait_for("another agent", lambda: daemons(worker).get("agent", agent) != agent)
            running = [*daemons(head).values(), *daemons(worker).values()]
        finally:
            for home in (worker, head):
                shell(home, STOP)
        assert not any(process.is_running() for process in running)
        assert str(HOOK_DIR) not in shell(worker, "echo $PYTHONPATH")
