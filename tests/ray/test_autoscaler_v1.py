from support.autoscaling import ScalingCluster, node_type

TYPES = {"small": (node_type(1, pool=1), 0.5), "big": (node_type(4, 16, pool=1), 16)}


def test_under_v1_ray_chooses_the_nodes_and_gputrim_says_so_once(tmp_path):
    with ScalingCluster(tmp_path, TYPES, {"RAY_enable_autoscaler_v2": "0"}) as cluster:
        cluster.drive("assert placement_group([{'GPU': 1}] * 4).wait(150)")
        assert cluster.launched("") == {"big": 1}
        assert cluster.autoscaler_log().count("gputrim needs autoscaler v2") == 1
