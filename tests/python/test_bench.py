"""`sparsekv bench`, and the report that ./dev bench writes."""

import json
import signal

import pytest

import sparsekv as skv
from bench import report
from bench.figures import Cell, compare
from support import COMMAND, PLAIN_SGD, cli, contents, started

SHORT = ["--rows", 1000, "--batch", 64, "--seconds", 0.05]


def test_bench_loads_servers_and_leaves_them_as_they_were(servers, client):
    client.create_sparse("emb", 2, **PLAIN_SGD).push([1], [[1, 2]])
    store = f"grpc://{servers.addresses}"
    figures = json.loads(cli("bench", store, *SHORT, "--threads", 2, "--zipf", 1, "--json").stdout)
    for work in figures["pull"], figures["push"]:
        assert work["calls"] >= 2
        assert work["keys_per_second"] == pytest.approx(64 * work["calls_per_second"])
        assert 0 < work["p50_ms"] <= work["p99_ms"]
    assert client.variables() == ["emb"]
    assert contents(client["emb"]) == {1: [-1, -2]}


def test_bench_prints_a_table_for_a_store_in_its_own_process(tmp_path):
    for store in [], [tmp_path / "data"]:
        header, pull, push = cli("bench", *store, *SHORT).stdout.splitlines()
        assert header.split() == ["keys/s", "calls/s", "p50", "ms", "p99", "ms"]
        assert pull.startswith("pull") and push.startswith("push")
    with skv.open(tmp_path / "data") as left:
        assert left.variables() == []


def test_an_interrupted_bench_drops_its_variable(servers, client):
    command = [COMMAND, "bench", f"grpc://{servers.addresses}", "--rows", 10, "--seconds", 200]
    with started(command) as process:
        while not client.variables():
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(100) != 0
    assert client.variables() == []


def test_bench_refuses_what_it_cannot_do(kv, tmp_path):
    kv.create_sparse("emb", 2)
    kv.save_all(tmp_path / "save")
    assert "is a save" in cli("bench", tmp_path / "save", status=1).stderr
    assert "budget" in cli("bench", "--memory", "16MiB", "--dim", 1024, status=1).stderr
    for flag, value in ("--rows", 0), ("--zipf", -1), ("--seconds", "nan"), ("--threads", 0):
        assert flag in cli("bench", flag, value, status=2).stderr


def test_a_comparison_is_judged_against_the_best_peer_trial_by_trial():
    rates = {"ours": [6, 9, 4], "slow": [1, 1, 9], "fast": [2, 3, 4]}
    sides = {name: iter(each).__next__ for name, each in rates.items()}
    *_, ratio = compare("Rates", "Pull", sides, trials=3, floor=3.5, aim=5)
    assert ratio.values == [3, 3, 1]
    assert ratio.missed


def test_the_report_replaces_its_own_section_and_shows_a_miss(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("above\n<!-- a -->\nold\n<!-- /a -->\nbelow\n")
    cells = [
        Cell("Rates", "Pull", "ours", [2, 3, 7]),
        Cell("Rates", "Pull", "theirs", [2, 2, 2]),
        Cell("Rates", "Pull", "Ratio", [1, 1.5, 3.5], at_least=2, aim=3),
    ]
    report.publish(page, "a", cells)
    text = page.read_text()
    assert text.startswith("above\n<!-- a -->") and text.endswith("<!-- /a -->\nbelow\n")
    assert "old" not in text
    assert "| 3.00 (2.00-7.00) |" in text and "| at least 2, aim 3: **missed** |" in text
    assert "theirs" in (tmp_path / "charts/a.svg").read_text()
    with pytest.raises(ValueError, match="<!-- b -->"):
        report.publish(page, "b", cells)
