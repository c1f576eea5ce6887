"""The chart's pods as local processes, and the dashboard and alerts that watch them."""

import contextlib
import json
import re
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
import yaml

import sparsekv as skv
from copies_support import Etcd, poll
from deploy_support import (
    GATEWAY,
    MONITORING,
    Release,
    answers,
    background,
    certificate,
    in_private_network,
    make_pod_network,
    prometheus,
    until_ready,
)
from support import PLAIN_SGD, cli, run

pytestmark = pytest.mark.deploy

KEYS = np.arange(1000)
SMALL = {"memory": "64MiB", "inFlight": "64MiB"}
TOKENS = {"token": {"token": "writer\n"}, "read": {"token": "reader\n"}}
HOST_NAMES = ["DNS:*.ads-server.shop.svc.cluster.local", "DNS:*.shop.svc.cluster.local"]


def train(kv):
    """Adds 1 to every weight."""
    kv.create_sparse("emb", 2, **PLAIN_SGD).push(KEYS, np.full((len(KEYS), 2), -1))


def weights(kv):
    return set(kv["emb"].pull(KEYS).flat)


@in_private_network
def test_servers_train_and_survive_restarts_at_new_addresses(tmp_path):
    make_pod_network(tmp_path)
    with Release(tmp_path, {"servers": SMALL}, TOKENS) as release:
        until_ready(release.pods)
        addresses, (first, second) = release.addresses["servers"], release.servers
        with pytest.raises(skv.Error, match="token"):
            skv.connect(addresses)
        with pytest.raises(urllib.error.HTTPError, match="401") as refusal:
            urllib.request.urlopen(f"http://{first.address}:9090/metrics")
        refusal.value.close()

        with skv.connect(addresses, token="writer") as kv:
            train(kv)
            first.kill()
            second.stop()
            for pod in release.pods:
                pod.start()
            until_ready(release.pods)
            train(kv)
            assert weights(kv) == {2}
            with pytest.raises(skv.Error, match="Read-only file system"):
                kv.save_all("nowhere")
        assert "closed" in [json.loads(line)["message"] for line in second.log().splitlines()]


@pytest.mark.parametrize("mutual", [False, True])
@in_private_network
def test_copies_under_etcd_and_tls_survive_a_lost_pod_and_a_full_restart(mutual, tmp_path):
    make_pod_network(tmp_path)
    secrets = TOKENS | {"tls": certificate(tmp_path / "tls", *HOST_NAMES)}
    secrets["etcd"] = certificate(tmp_path / "etcd", f"IP:{GATEWAY}")
    files = ("ca.crt", "tls.crt", "tls.key")
    tls = {
        option: tmp_path / "tls" / file
        for option, file in zip(("tls_ca", "tls_cert", "tls_key"), files, strict=True)
        if mutual or option == "tls_ca"
    }
    with contextlib.ExitStack() as stack:
        etcd_files = [tmp_path / "etcd" / file for file in files]
        etcd = stack.enter_context(Etcd(tmp_path, tls=etcd_files, host=GATEWAY))
        values = {
            "servers": SMALL,
            "tls": {"secret": "tls", "mutual": mutual},
            "metrics": {"public": True},
            "etcd": {"endpoints": [etcd.addresses], "copies": 2, "spares": 1}
            | {"tlsSecret": "etcd", "clientCertificate": True},
        }
        release = stack.enter_context(Release(tmp_path, values, secrets))
        addresses = release.addresses["servers"]

        def status():
            flags = [f"--{option.replace('_', '-')}={file}" for option, file in tls.items()]
            env = {"SPARSEKV_TOKEN": "writer"}
            return json.loads(
                cli("status", f"grpc://{addresses}", "--json", *flags, env=env).stdout
            )

        def is_spread():
            """Whether each share has two copies in sync, on different nodes."""
            copies = [s for s in status()["servers"] if s["role"] in ("primary", "backup")]
            return len(copies) == len({(s["index"], s["zone"]) for s in copies}) == 4

        until_ready(release.pods)
        poll(is_spread)
        assert answers(f"http://{release.pods[0].address}:9090/metrics")
        with pytest.raises(skv.Error, match="token"):
            skv.connect(addresses, **tls)
        kv = stack.enter_context(skv.connect(addresses, token="writer", **tls))
        train(kv)

        primary = next(s["address"] for s in status()["servers"] if s["role"] == "primary")
        [lost] = [pod for pod in release.pods if primary.startswith(f"{pod.name}.")]
        lost.kill()
        train(kv)
        lost.start()
        until_ready(release.pods)

        for pod in release.pods:
            pod.kill()
        for pod in release.pods:
            pod.start()
        until_ready(release.pods)
        poll(lambda: status()["healthy"])
        train(kv)
        assert weights(kv) == {3}


@contextlib.contextmanager
def bucket(root):
    """Yields the endpoint of an S3 server that has an empty bucket."""
    endpoint = f"http://{GATEWAY}:5000"
    with background([sys.executable, "-m", "moto.server", "-H", GATEWAY], root / "moto.log"):
        poll(lambda: answers(urllib.request.Request(f"{endpoint}/bucket", method="PUT")))
        yield endpoint


@pytest.mark.parametrize("place", ["claim", "s3"])
@in_private_network
def test_followers_are_ready_once_they_have_the_save(place, tmp_path):
    make_pod_network(tmp_path)
    name = "the $(POD_NAME) export"
    values = {"servers": SMALL | {"count": 1}, "readTokenSecret": "read"}
    values["followers"] = SMALL | {"save": name, "count": 2}
    secrets = TOKENS | {"aws": {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key"}}
    with contextlib.ExitStack() as stack:
        values["saves"] = {"claim": "saves"}
        if place == "s3":
            endpoint = stack.enter_context(bucket(tmp_path))
            values["saves"] = {"url": "s3://bucket/models/"}
            values["s3"] = {"secret": "aws", "region": "us-east-1", "endpoint": endpoint}
        release = stack.enter_context(Release(tmp_path, values, secrets))
        until_ready(release.servers)
        for pod in release.followers:
            # It logs this once it has looked for the save.
            poll(lambda pod=pod: pod.passes("startup") and "a read-only copy" in pod.log())
            assert pod.passes("liveness")
            assert not pod.passes("readiness")

        kv = stack.enter_context(skv.connect(release.addresses["servers"], token="writer"))
        train(kv)
        kv.save_all(name, weights_only=True)
        until_ready(release.followers)
        served = stack.enter_context(skv.connect(release.addresses["followers"], token="reader"))
        assert weights(served) == {1}

        # The part's Service now leads the same client to its other pod.
        release.followers[0].stop()
        release.publish_names()
        assert weights(served) == {1}

        release.followers[1].kill()
        release.followers[1].start()
        train(kv)
        kv.save_all(name, weights_only=True, incremental=True)
        poll(lambda: weights(served) == {2})


def test_the_alerts_pass_their_unit_tests_and_each_has_one():
    run(["promtool", "check", "rules", "alerts.yaml"], cwd=MONITORING)
    run(["promtool", "test", "rules", "alerts_test.yaml"], cwd=MONITORING)
    tests = yaml.safe_load((MONITORING / "alerts_test.yaml").read_text())["tests"]
    tested = {c["alertname"] for test in tests for c in test["alert_rule_test"] if c["exp_alerts"]}
    assert tested == {rule["alert"] for rule in alerts()}


def alerts():
    return yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]


def dashboard_queries():
    """Each panel's queries, with the variables filled in as Grafana would."""
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return {
        (panel["title"], target["refId"]): target["expr"]
        .replace("$release", "shop/ads")
        .replace("$__rate_interval", "1m")
        for panel in panels
        if panel["type"] != "row"
        for target in panel["targets"]
    }


@in_private_network
def test_the_dashboard_and_the_alerts_find_their_series_on_real_servers(tmp_path):
    make_pod_network(tmp_path)
    with contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path, host=GATEWAY))
        values = {
            "servers": SMALL | {"count": 1},
            "etcd": {"endpoints": [etcd.addresses], "copies": 2},
            "followers": SMALL | {"save": "export", "replicas": 1},
            "saves": {"claim": "saves"},
            "readTokenSecret": "read",
        }
        release = stack.enter_context(Release(tmp_path, values, TOKENS))
        until_ready(release.servers)
        kv = stack.enter_context(skv.connect(release.addresses["servers"], token="writer"))
        train(kv)
        kv.save_all("export", weights_only=True)
        until_ready(release.followers)
        targets = [target for pod in release.pods for target in pod.targets()]
        discovery = {"kubernetes_sd_configs": [], "static_configs": targets}
        get = stack.enter_context(prometheus(tmp_path, discovery, token="reader"))

        def values_of(query):
            found = get("query", query=query)["result"]
            return [float(each["value"][1]) for each in found if each["value"][1] != "NaN"]

        def is_answered(query):
            train(kv)  # Rates and percentiles need calls between scrapes.
            return values_of(query)

        # With every pod scraped, a total that counted copies or followers would be too high.
        poll(lambda: values_of("sum(up)") == [3])
        queries = dashboard_queries()
        assert sum(values_of(queries["Rows", "A"])) == len(KEYS)
        assert values_of(queries["Servers and followers up", "B"]) == [3]
        metrics = {name for rule in alerts() for name in re.findall(r"sparsekv_\w+", rule["expr"])}
        for query in [*queries.values(), *metrics]:
            print(query)
            poll(lambda query=query: is_answered(query), seconds=30)

        def pending():
            return {
                (a["labels"]["alertname"], a["labels"]["instance"]) for a in get("alerts")["alerts"]
            }

        assert pending() == set()
        [backup] = get("query", query='sparsekv_role{role="backup"} == 1')["result"]
        [lost] = [pod for pod in release.servers if pod.name == backup["metric"]["instance"]]
        [primary] = set(release.servers) - {lost}
        lost.kill()
        expected = {("SparsekvDown", lost.name), ("SparsekvCopiesMissing", primary.name)}
        poll(lambda: is_answered("up") and pending() == expected)
