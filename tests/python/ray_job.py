"""A job on a Ray cluster of two local nodes. test_clusters.py runs it in a network of its own."""

import os
import pickle
import signal
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Keeps Ray on 127.0.0.1.
    RAY_memory_monitor_refresh_ms="0",
)

import numpy as np
import ray
import ray.train
from ray.cluster_utils import Cluster
from ray.experimental import internal_kv
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

import sparsekv as skv
import sparsekv.ray
from copies_support import Etcd

KEYS = np.arange(100)
PUSHES = 300


@ray.remote(num_cpus=0, max_retries=0)
def push(servers, rank):
    with servers.connect(timeout=200) as kv:
        for number in range(PUSHES):
            kv["emb"].push(KEYS, np.ones(100))
            if (rank, number) == (0, 100):
                ray.kill(servers._actors[0], no_restart=False)
            if (rank, number) == (1, 200):
                os.kill(ray.get(servers._actors[1].pid.remote()), signal.SIGKILL)


def train(config):
    context = ray.train.get_context()
    ranks = {"rank": context.get_world_rank(), "world_size": context.get_world_size()}
    with skv.Communicator(config["servers"].connect(), "sync", **ranks) as comm:
        for _ in range(10):
            comm["emb"].push(KEYS, np.full(100, 1 + 2 * comm.rank))
            comm.step()


@ray.remote(num_cpus=0)
class Reader:
    def __init__(self, variable):
        self.variable = variable

    async def size(self, client):
        return len(self.variable) + client.size("emb")


def check_that_the_token_travels_unseen(servers, directory):
    client = skv.connect(servers.addresses, token=servers.token)
    emb = client["emb"]
    in_closure = ray.remote(num_cpus=0)(lambda: len(emb))
    assert ray.get([in_closure.remote(), Reader.remote(emb).size.remote(client)]) == [100, 200]
    keys = internal_kv._internal_kv_list("", namespace="sparsekv")
    stored = [
        *(dumps(x) for dumps in (pickle.dumps, ray.cloudpickle.dumps) for x in (servers, emb)),
        *(key + internal_kv._internal_kv_get(key, namespace="sparsekv") for key in keys),
        *(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()),
        repr(servers).encode(),
    ]
    assert keys and not any(servers.token.encode() in data for data in stored)


def check_that_default_budgets_fit_together():
    with skv.LargeScaleKV() as alone, sparsekv.ray.start(3) as servers:
        assert 0.99 < servers.connect().stats().budget_bytes / alone.stats().budget_bytes <= 1


def check_that_a_lost_nodes_server_is_replaced(cluster, node, directory):
    with (
        Etcd(directory) as etcd,
        sparsekv.ray.start(
            1, dir=f"{directory}/copies", memory="32MiB", copies=2, etcd=etcd.addresses
        ) as servers,
    ):
        emb = servers.connect().create_sparse(
            "emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0)
        )
        emb.push(KEYS, np.ones(100))
        [lost] = [actor for actor in servers._actors if node_of(actor) == node.node_id]
        [kept] = [actor for actor in servers._actors if actor is not lost]
        cluster.remove_node(node)
        emb.push(KEYS, np.ones(100))
        sparsekv.ray._wait_for_copies([ray.get(lost.address.remote())], servers.token)
        # Freeze the server that has not moved, and delay the other's actor. The first address that
        # `connect` hears is then the frozen server's.
        os.kill(ray.get(kept.pid.remote()), signal.SIGSTOP)
        lost.__ray_call__.remote(lambda _: time.sleep(0.2))
        assert (servers.connect()["emb"].pull(KEYS) == -2).all()
        ray.kill(kept)
        assert (servers.connect()["emb"].pull(KEYS) == -2).all()


def check_that_resized_servers_start_again(directory):
    with Etcd(f"{directory}/resizing") as etcd:
        options = {"dir": f"{directory}/resized", "memory": "32MiB", "etcd": etcd.addresses}
        with sparsekv.ray.start(1, **options) as servers:
            emb = servers.connect().create_sparse(
                "emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0)
            )
            for count in 4, 2:
                servers.resize(count)
                emb.push(KEYS, np.ones(100))
                status = sparsekv.ray._status(servers.addresses, servers.token)
                assert status["count"] == len(servers.addresses) == count
        with sparsekv.ray.start(2, nodes=servers.nodes, **options) as servers:
            assert (servers.connect()["emb"].pull(KEYS) == -2).all()


def node_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_id()))


def main(directory):
    node = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
    try:
        second_node = cluster.add_node(**node)
        ray.init(cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        with sparsekv.ray.start(dir=directory, memory="32MiB") as servers:
            assert len(set(map(node_of, servers._actors))) == 2
            before = ray.get([actor.pid.remote() for actor in servers._actors])
            emb = servers.connect().create_sparse(
                "emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0)
            )
            ray.get([push.remote(servers, rank) for rank in range(2)])
            DataParallelTrainer(
                train,
                train_loop_config={"servers": servers},
                scaling_config=ray.train.ScalingConfig(num_workers=2),
                run_config=ray.train.RunConfig(storage_path=f"{directory}/results"),
            ).fit()
            assert (emb.pull(KEYS) == -2 * PUSHES - 20).all()
            after = ray.get([actor.pid.remote() for actor in servers._actors])
            assert not set(before) & set(after)
            check_that_the_token_travels_unseen(servers, f"{directory}/results")
        assert not any(os.path.exists(f"/proc/{pid}") for pid in after)
        check_that_default_budgets_fit_together()
        check_that_resized_servers_start_again(directory)
        check_that_a_lost_nodes_server_is_replaced(cluster, second_node, directory)
    finally:
        ray.shutdown()
        cluster.shutdown()
    print("no push was lost")


if __name__ == "__main__":
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAY_TMPDIR"] = scratch
        main(sys.argv[1])
