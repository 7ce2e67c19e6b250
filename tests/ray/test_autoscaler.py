"""Node choice on a live autoscaling cluster, with no gputrim service anywhere.

Each test has a pool of node types of its own, which its work names as a resource.
"""

import re

import pytest

from support.autoscaling import ScalingCluster, node_type

TYPES = {
    "cheap-small": (node_type(1, cheap=1), 0.5),
    "cheap-big": (node_type(2, 8, cheap=1), 8),
    "exact-standard": (node_type(0, 2, exact=1, labels={"zone": "a"}), 1),
    "exact-premium": (node_type(0, 4, exact=1, labels={"zone": "a"}), 3),
    "exact-elsewhere": (node_type(0, 4, exact=1, labels={"zone": "b"}), 0.1),
    "scarce-gone": (node_type(1, scarce=1) | {"node_config": {"sold_out": True}}, 0.5),
    "scarce-next": (node_type(1, scarce=1), 1),
    "scarce-dear": (node_type(1, scarce=1), 5),
    "pair": (node_type(2, pair=1), 2),
    "quad": (node_type(4, quad=1), 4),
    "slivers": (node_type(2, slivers=1), 2),
    "gang": (node_type(2, gang=1), 2),
    "state": (node_type(1, state=1), 1),
}


@pytest.fixture(scope="module")
def scaling(tmp_path_factory):
    with ScalingCluster(tmp_path_factory.mktemp("scaling"), TYPES) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def never_falls_back(scaling):
    yield
    complaint = re.search(r"gputrim (failed|could not).{0,3000}", scaling.autoscaler_log(), re.S)
    assert not complaint, complaint[0]


def test_the_cheapest_nodes_are_bought_and_no_more(scaling):
    scaling.drive("places(start(2, 'cheap', num_gpus=1))")
    assert scaling.launched("cheap") == {"cheap-small": 2}


def test_work_the_size_of_the_standard_node_gets_no_higher_tier(scaling):
    scaling.drive("places(start(2, 'exact', num_cpus=2, label_selector={'zone': 'a'}))")
    assert scaling.launched("exact") == {"exact-standard": 2}


def test_a_type_that_cannot_be_launched_gives_way_to_the_next_cheapest(scaling):
    scaling.drive("places(start(1, 'scarce', num_gpus=1))")
    assert scaling.launched("scarce") == {"scarce-next": 1}


def test_leftovers_on_separate_cards_are_not_added_up(scaling):
    scaling.drive("""
        first = start(2, "pair", num_gpus=0.6)
        places(first)
        assert len(set(places(first + start(1, "pair", num_gpus=0.6)))) == 3
        wait_for("the leftovers to be free again", lambda: all(
            group["state"] == "REMOVED" for group in placement_group_table().values()
        ))
    """)
    assert scaling.launched("pair") == {"pair": 2}


def test_a_reservation_ends_when_the_process_that_asked_for_it_is_killed(scaling):
    scaling.drive("""
        import os, subprocess, sys

        worker = start(1, "pair", num_gpus=0.6)
        node, _ = places(worker)[0]
        asker = subprocess.Popen([sys.executable, "-c", f'''if True:
            import time
            from gputrim.ray_integration.autoscaler.plugs import Plug, PlugHolder
            holder = PlugHolder("{os.environ["RAY_ADDRESS"]}")
            holder.hold([Plug("{node}", 6000, (4000,))])
            time.sleep(300)
        '''])
        states = lambda: {group["state"] for group in placement_group_table().values()}
        wait_for("the reservation", lambda: "CREATED" in states())
        asker.kill()
        wait_for("it to end", lambda: states() == {"REMOVED"})
    """)


def test_fractions_do_not_wait_beside_whole_free_cards(scaling):
    scaling.drive("""
        from ray.autoscaler.sdk import request_resources

        request_resources(bundles=[{"GPU": 4, "quad": 1}] * 2)
        try:
            wait_for("two nodes", lambda: len(nodes("quad")) == 2)
            assert len(set(places(start(5, "quad", num_gpus=0.6)))) == 5
        finally:
            request_resources(bundles=[])
    """)
    assert scaling.launched("quad") == {"quad": 2}


def test_a_fraction_that_does_not_divide_a_card_runs_too(scaling):
    # Two cards hold ten of these, though their sum would hold eleven.
    scaling.drive("assert len(set(places(start(11, 'slivers', num_gpus=0.18)))) >= 3")
    assert scaling.launched("slivers") == {"slivers": 2}


def test_a_group_of_fractions_is_placed(scaling):
    scaling.drive("assert placement_group([{'GPU': 0.6, 'gang': 0.01}] * 3).wait(150)")
    assert scaling.launched("gang") == {"gang": 2}


def test_empty_nodes_go_down_to_zero_whatever_queues_but_state_is_never_lost(scaling):
    scaling.drive("""
        workers = start(3, "state", num_gpus=0.5)
        where = [node for node, _ in places(workers)]
        quiet = workers[0]
        assert ray.get(quiet.bump.remote()) == 1

        # Tasks keep arriving for the quiet actor's node, which has no room for them.
        pinned = {"ray.io/node-id": where[0]}
        task, waiting = ray.remote(num_cpus=0, num_gpus=1, label_selector=pinned)(lambda: 1), []
        for worker in workers[1:]:
            ray.kill(worker)
        wait_for(
            "the emptied node to go",
            lambda: waiting.append(task.remote()) or nodes("state") == where[:1],
            every_s=0.5,
        )
        newcomer = start(1, "state", num_gpus=0.5)
        assert places(newcomer)[0][0] == where[0]
        assert ray.get(quiet.bump.remote()) == 2
    """)
    scaling.drive("wait_for('no workers', lambda: sum(n['Alive'] for n in ray.nodes()) == 1)")
    assert scaling.launched("state") == {"state": 2}
