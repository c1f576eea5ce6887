"""`sparsekv status`, and what servers log of their changes."""

import os
import re

import pytest

import sparsekv as skv
from cluster_support import create_filled, plain_call, restart_on, status_of
from support import Servers, cli


def table_of(addresses, *flags):
    """The words of each line that is not blank."""
    lines = cli("status", f"grpc://{addresses}", *flags).stdout.splitlines()
    return [" ".join(line.split()) for line in lines if line]


def test_the_status_of_a_healthy_cluster(servers, client):
    backwards = ",".join(server.address for server in reversed(servers))
    status = status_of(backwards)
    cluster = status.pop("cluster")
    assert re.fullmatch("[0-9a-f]{16}", cluster)
    assert status == {
        "epoch": 1,
        "count": 2,
        "copies": 1,
        "healthy": True,
        "servers": [
            {"address": server.address, "index": index, "role": "primary"}
            for index, server in enumerate(servers)
        ],
    }
    assert table_of(backwards) == [
        f"healthy: 2 of 2 servers up, cluster {cluster}, epoch 1",
        "index address role",
        f"0 {servers[0].address} primary",
        f"1 {servers[1].address} primary",
    ]


def test_status_does_not_found_a_cluster(servers):
    assert table_of(servers.addresses)[0] == "healthy: 2 of 2 servers up, in no cluster yet"
    assert status_of(servers.addresses)["cluster"] is None


@pytest.mark.parametrize("victim", [0, 1])
def test_status_says_which_server_is_down(servers, client, victim):
    cluster = status_of(servers.addresses)["cluster"]
    servers[victim].kill()
    roles = ["down" if index == victim else "primary" for index in range(2)]

    status = status_of(servers.addresses, "--timeout=1")
    assert (status["cluster"], status["count"], status["healthy"]) == (cluster, 2, False)
    assert [(each["index"], each["address"], each["role"]) for each in status["servers"]] == [
        (index, servers[index].address, roles[index]) for index in range(2)
    ]
    summary, _, *rows, reason = table_of(servers.addresses, "--timeout=1")
    assert summary.startswith("NOT HEALTHY: 1 of 2 servers up")
    assert rows == [f"{index} {servers[index].address} {roles[index]}" for index in range(2)]
    assert servers[victim].address in reason and "could not connect" in reason


def test_status_says_which_server_has_lost_rows(servers, client):
    create_filled(client)
    before = status_of(servers.addresses)
    restart_on(servers[0])
    status, table = status_of(servers.addresses), table_of(servers.addresses)
    assert (status["cluster"], status["healthy"]) == (before["cluster"], False)
    assert table[0].startswith("NOT HEALTHY: 2 of 2 servers up")
    assert table[-1] == status["error"]
    assert f"server 0 at {servers[0].address} has lost rows" in status["error"]

    client.accept_loss()
    assert status_of(servers.addresses) == before | {"epoch": 2}


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["table", "json"])
def test_status_fails_if_no_server_answers(servers, flags):
    for server in servers:
        server.kill()
    result = cli("status", f"grpc://{servers.addresses}", "--timeout=0.2", *flags, status=1)
    assert result.stdout == ""
    assert servers[0].address in result.stderr and "could not connect" in result.stderr


def test_status_refuses_a_directory(tmp_path):
    assert "grpc://" in cli("status", tmp_path, status=1).stderr


def stop_and_read_log(servers, capfd):
    """Returns (what, who, how it ended) for each line, of any server, about a client's request."""
    for server in servers:
        server.process.terminate()
        server.process.communicate()
    return re.findall(r"(\w+ of .*), asked by (.*?): ((?:not )?done .*)", capfd.readouterr().err)


def test_each_server_logs_who_asked_for_what_and_how_it_ended(tmp_path, capfd):
    with Servers(tmp_path, 2) as servers:
        with skv.connect(servers.addresses) as kv:
            emb = create_filled(kv)
            emb.configure(expiry=skv.Idle(5))
            kv.save_all("all")
            kv.save("emb", "one")
            kv.load_all("all")
            kv.load("copy", "one", source="emb")
            emb.shrink()
            kv.drop("emb")
        log = stop_and_read_log(servers, capfd)
    expected = [
        "founding of the cluster",
        'create of "emb"',
        'configure of "emb"',
        'save of all variables in "all"',
        'save of "emb" in "one"',
        'load of all variables from "all"',
        'load of "copy" from "one"',
        'shrink of "emb"',
        'drop of "emb"',
    ]
    assert sorted(what for what, _, _ in log) == sorted(2 * expected)
    for what, who, ending in log:
        assert f"process {os.getpid()} of user {os.getuid()}" in who and "127.0.0.1" in who, what
        assert re.fullmatch(r"done in \d+\.\d+ s", ending), what


def test_each_server_logs_why_a_request_failed(tmp_path, capfd):
    with Servers(tmp_path, 2) as servers:
        with skv.connect(servers.addresses) as kv:
            with pytest.raises(skv.Error):
                kv.load_all("nowhere")
            with pytest.raises(skv.UnknownVariableError):
                kv.drop("absent")
        log = stop_and_read_log(servers, capfd)
    for request, cause in [("load of", "nowhere"), ("drop of", 'no variable "absent"')]:
        endings = [ending for what, _, ending in log if what.startswith(request)]
        assert len(endings) == 2
        for ending in endings:
            assert re.match(rf"not done after \d+\.\d+ s: .*{cause}", ending)


def test_a_plain_clients_create_and_drop_are_logged(tmp_path, capfd):
    with Servers(tmp_path, 1) as servers:
        plain_call(servers[0], "Create", variable="emb", spec='{"dim": 1}')
        plain_call(servers[0], "Drop", variable="emb")
        log = stop_and_read_log(servers, capfd)
    assert [what for what, _, _ in log] == ['create of "emb"', 'drop of "emb"']
    assert all("127.0.0.1" in who and ending.startswith("done in") for _, who, ending in log)
