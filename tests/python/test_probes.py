"""What Kubernetes and a monitoring system see of a server: health, JSON logs and lag."""

import contextlib
import json
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import sparsekv as skv
from cluster_support import KEYS, ONES, create_filled
from copies_support import Cluster, Etcd, free_ports, poll
from support import COMMAND, Server, cli, started
from test_operations import METHODS, codes


def is_serving(address, service=""):
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(channel).Check(request, wait_for_ready=True, timeout=60)
    return reply.status == reply.SERVING


def metric(address, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    return next((f.samples[0].value for f in families if f.name == f"sparsekv_{name}"), None)


def next_address(server):
    return server.process.stdout.readline().split()[-1]


def test_a_server_is_live_while_it_recovers_and_its_health_port_has_nothing_else(tmp_path):
    (tmp_path / "token").write_text("secret")
    flags = ["--dir", tmp_path / "data", "--token-file", tmp_path / "token"]
    server = Server(*flags, "--health", "127.0.0.2:0")
    health = next_address(server)
    assert is_serving(health) and is_serving(server.address)
    others = [method for method in METHODS if "Health" not in method]
    assert codes(grpc.insecure_channel(health), "secret", others) == {"UNIMPLEMENTED"}
    with skv.connect(server.address, token="secret") as kv:
        create_filled(kv)
    server.kill()
    with started(
        [
            *server.command,
            "--listen",
            server.address,
            "--health",
            health,
            "--test-recovery-pause-ms",
            60_000,
        ]
    ):
        for address in health, server.address:
            assert is_serving(address, "liveness") and not is_serving(address)


def test_a_follower_is_ready_once_it_has_a_save_and_says_how_stale_it_is(kv, tmp_path):
    with contextlib.ExitStack() as stack:
        follower = Server("--follow", tmp_path / "export", "--metrics", "127.0.0.2:0")
        stack.callback(follower.kill)
        metrics = next_address(follower)
        assert is_serving(follower.address, "liveness") and not is_serving(follower.address)
        assert metric(metrics, "follower_save_age_seconds") is None
        create_filled(kv)
        kv.save_all(tmp_path / "export")
        poll(lambda: is_serving(follower.address))
        assert metric(metrics, "follower_staleness_seconds") == 0
        (tmp_path / "export/manifest.json").rename(tmp_path / "manifest.json")
        poll(lambda: metric(metrics, "follower_staleness_seconds") > 0.3)
        assert is_serving(follower.address)
        (tmp_path / "manifest.json").rename(tmp_path / "export/manifest.json")
        poll(lambda: metric(metrics, "follower_staleness_seconds") == 0)
        assert metric(metrics, "follower_save_age_seconds") > 0.3


def test_under_etcd_only_a_copy_in_sync_or_a_needless_spare_is_ready(tmp_path):
    with Etcd(tmp_path) as etcd, Cluster(tmp_path, etcd) as cluster:
        metrics = [f"127.0.0.3:{port}" for port in free_ports(3)]
        primary, backup, spare = (cluster.add("--metrics", address) for address in metrics)
        poll(lambda: all(is_serving(each.address) for each in cluster))
        assert cluster.status()["healthy"] and cluster.having("spare") is spare
        with cluster.connect() as kv, ThreadPoolExecutor() as pool:
            emb, pushing = create_filled(kv), threading.Event()

            def push():
                while pushing.is_set():
                    emb.push(KEYS, ONES)

            assert metric(metrics[0], "backup_lag_records") == 0
            poll(lambda: metric(metrics[1], "backup_lag_seconds") == 0)
            pushing.set()
            pushed = pool.submit(push)
            try:
                poll(lambda: metric(metrics[0], "backup_lag_records") > 0)
            finally:
                pushing.clear()
            pushed.result()
        cluster.until_healthy()
        for server in backup, spare:
            server.kill()
        poll(lambda: not cluster.status()["healthy"] and "dropped" in primary.log())
        primary.freeze()
        backup.start()
        assert is_serving(backup.address, "liveness") and not is_serving(backup.address)
        primary.thaw()
        poll(lambda: is_serving(backup.address))


def test_every_line_of_a_json_log_is_json(tmp_path):
    command = [COMMAND, "serve", "--log-format", "json", "--save-root", tmp_path]
    with started([*command, "--listen", "127.0.0.2:0"], stderr=subprocess.PIPE) as server:
        address = server.stdout.readline().split()[-1]
        with skv.connect(address) as kv:
            kv.create_sparse('a "name" {}', 1).push([1], np.ones((1, 1)))
            with pytest.raises(skv.FileError):
                kv.load_all(b"\xff\n")
        refusal = cli(*command[1:], "--listen", address, status=1).stderr
        server.terminate()
        lines = [json.loads(line) for line in server.communicate()[1].splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo for line in lines)
    assert any("name" in line["message"] for line in lines) and lines[-1]["message"] == "closed"
    assert json.loads(refusal)["level"] == "error" and address in json.loads(refusal)["message"]
