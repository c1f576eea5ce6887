"""What servers report of their budgets, their background work and settings that they refuse."""

import json
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import sparsekv as skv
from support import COMMAND, cli, python_command, started

TASKS = ["recovery_point", "eviction", "log_sync", "compaction", "cleanup", "follow"]


def test_a_background_failure_shows_in_the_log_the_metrics_and_inspect(kv, tmp_path):
    kv.create_sparse("emb", 1).push([1], [1])
    kv.save_all(tmp_path / "save")
    flags = ["--listen=127.0.0.2:0", "--metrics=127.0.0.2:0", "--follow", tmp_path / "save"]
    with started([COMMAND, "serve", *flags], stderr=subprocess.PIPE) as server:
        address, metrics = (server.stdout.readline().split()[-1] for _ in range(2))

        def scrape(name):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://{metrics}/metrics") as page:
                families = text_string_to_metric_families(page.read().decode())
            samples = (sample for family in families for sample in family.samples)
            return {s.labels["task"]: s.value for s in samples if s.name == f"sparsekv_{name}"}

        def errors():
            report = json.loads(cli("inspect", f"grpc://{address}", "--json").stdout)
            return report["background_errors"]

        zeros = dict.fromkeys(TASKS, 0)
        assert scrape("background_failures_total") == scrape("background_failing") == zeros
        assert errors() == []

        manifest = next((tmp_path / "save").glob("*.json"))
        sound = manifest.read_bytes()
        manifest.write_bytes(b"damaged")
        assert any("[error] following the save failed" in line for line in server.stderr)
        assert scrape("background_failing") == zeros | {"follow": 1}
        [error] = errors()
        assert (error["task"], error["ongoing"]) == ("follow", True)
        assert error["message"].startswith(f"server {address}: ")
        assert "follow is failing" in cli("inspect", f"grpc://{address}").stdout

        manifest.write_bytes(sound)
        assert any("works again" in line for line in server.stderr)
        assert scrape("background_failing") == zeros
        [error] = errors()
        assert not error["ongoing"]
        assert scrape("background_failures_total")["follow"] == error["count"] > 0


def test_inspect_shows_whether_a_clock_is_set(servers, client):
    def clock_is_set():
        report = json.loads(cli("inspect", f"grpc://{servers.addresses}", "--json").stdout)
        return report["variables"][0]["clock_is_set"]

    client.create_sparse("emb", 1, expiry=skv.Idle(30))
    assert not clock_is_set()
    cli("shrink", f"grpc://{servers.addresses}", "--now=20000")
    assert clock_is_set()


def test_launch_shares_the_default_budget_among_its_servers():
    code = """
        import os, sparsekv as skv
        print(skv.connect(os.environ["SPARSEKV_SERVERS"]).stats().budget_bytes)
    """
    one, three = (
        int(cli("launch", "--servers", count, "--", *python_command(code)).stdout.split()[-1])
        for count in (1, 3)
    )
    assert three == pytest.approx(one, abs=2**20)


@pytest.mark.parametrize(
    "command",
    [
        "serve --listen=127.0.0.2:0 --save-root=gs://bucket/x",
        "launch --save-root=gs://bucket/x -- true",
        "launch --dir=gs://bucket/x -- true",
    ],
)
def test_a_url_is_refused_as_a_servers_folder(command, tmp_path):
    assert "gs://bucket/x is a URL" in cli(*command.split(), status=1, cwd=tmp_path).stderr
    assert not any(tmp_path.iterdir())
