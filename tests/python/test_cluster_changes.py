"""A create, drop, configure or load happens on all servers or on none."""

import contextlib
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsekv as skv
from cluster_support import CUT, KEYS, ONES, Proxies, common_catalog, create_filled, values
from support import PLAIN_SGD, Servers, python_command, saved, started, wait_until

each_server = pytest.mark.parametrize("victim", [0, 1])
# The proxies recognize a push by the bytes of its gradients.
GRADIENT = 1234.5
PUSH = np.full(4, GRADIENT, np.float32).tobytes()


@each_server
def test_a_create_and_a_drop_leave_no_trace_if_a_server_is_down(servers, client, victim):
    create_filled(client)
    with skv.connect(servers.addresses, timeout=1) as hasty:
        hasty.stats()
        servers[victim].kill()
        with ThreadPoolExecutor(2) as pool:
            changes = [pool.submit(hasty.create_sparse, "new", 4), pool.submit(hasty.drop, "emb")]
        for change in changes:
            with pytest.raises(skv.UnavailableError, match=servers[victim].address):
                change.result()
    servers[victim].start()
    assert common_catalog(servers).keys() == {"emb"}
    assert values(client["emb"]) == {1}
    assert client.create_sparse("new", 8).pull(KEYS).shape == (len(KEYS), 8)
    client.drop("emb")
    assert len(client.create_sparse("emb", 1, **PLAIN_SGD)) == 0


@each_server
@pytest.mark.parametrize("change", ["create", "drop", "load_all"])
def test_a_change_is_whole_if_a_server_restarts_before_the_decision(
    servers, client, victim, change, tmp_path
):
    emb = create_filled(client)
    client.save_all("save")
    emb.push(KEYS, -ONES)
    with (
        ThreadPoolExecutor(1) as pool,
        Proxies(servers) as proxies,
        skv.connect(proxies.addresses) as changer,
    ):
        proxies[0].hold_at(CUT)
        running = pool.submit(
            {
                "create": lambda: changer.create_dense("new", np.ones(50_000)),
                "drop": lambda: changer.drop("emb"),
                "load_all": lambda: changer.load_all("save"),
            }[change]
        )
        link = proxies[0].held()
        servers[victim].kill()
        servers[victim].start()
        link.released.set()
        running.result()

    expected = {"create": {"emb", "new"}, "drop": set(), "load_all": {"emb"}}[change]
    assert common_catalog(servers).keys() == expected
    if change == "create":
        assert (client["new"].pull() == 1).all()
    elif change == "drop":
        assert len(client.create_sparse("emb", 1, **PLAIN_SGD)) == 0
    else:
        client.save_all("after")
        assert saved(tmp_path / "after") == {key: [1] for key in KEYS}


def race(servers, change):
    """Makes change(client, 1) and change(client, 2) at once, many times. Yields after each pair."""
    together = threading.Barrier(2)

    def run(kv, number):
        together.wait()
        change(kv, number)

    with (
        skv.connect(servers.addresses) as first,
        skv.connect(servers.addresses) as second,
        ThreadPoolExecutor(2) as pool,
    ):
        for _ in range(20):
            yield list(pool.map(run, [first, second], [1, 2]))


def test_of_two_loads_at_once_one_wins_everywhere(servers, client):
    for number in (1, 2):
        emb, other = create_filled(client), create_filled(client, "other")
        client.save_all(f"save-{number}")
    for _ in race(servers, lambda kv, number: kv.load_all(f"save-{number}")):
        assert values(emb) | values(other) in ({1}, {2})


def test_of_two_configures_at_once_one_wins_everywhere(servers, client):
    emb = client.create_sparse("emb", 1, optimizer=skv.SGD(3), initializer=skv.Constant(0))
    for _ in race(servers, lambda kv, number: kv["emb"].configure(optimizer=skv.SGD(number))):
        rate = emb.spec.optimizer.lr
        emb.push(KEYS, -ONES)
        assert rate in (1, 2) and values(emb) == {rate}
        emb.erase(KEYS)
        emb.configure(optimizer=skv.SGD(3))


def test_others_go_on_after_a_client_is_killed_in_a_configure_or_a_load(tmp_path, record_property):
    changes = ["kv['emb'].configure(optimizer=skv.Adam())", "kv.load_all('save')"]
    with contextlib.ExitStack() as stack:
        # A cluster for each change, so that the two leases run out side by side.
        clusters = []
        for number, change in enumerate(changes):
            (root := tmp_path / str(number)).mkdir()
            servers = stack.enter_context(Servers(root, 2))
            proxies = stack.enter_context(Proxies(servers))
            kv = stack.enter_context(skv.connect(servers.addresses, timeout=30))
            emb = create_filled(kv)
            kv.save_all("save")
            emb.push(KEYS, -ONES)
            proxies[0].hold_at(CUT)
            code = f"import sys, sparsekv as skv; kv = skv.connect(sys.argv[1]); {change}"
            with started(python_command(code, proxies.addresses)):
                proxies[0].held()
            clusters.append((servers, kv, emb, time.monotonic()))

        for number, (servers, kv, emb, killed_at) in enumerate(clusters):
            emb.push(KEYS, -ONES)
            assert values(emb) == {3}
            kv.load_all("save")
            record_property(f"seconds {number}", time.monotonic() - killed_at)
            assert values(emb) == {1}
            assert common_catalog(servers)["emb"][0]["optimizer"]["type"] == "sgd"


def test_an_interrupted_push_does_not_land_on_rows_that_are_loaded_later(servers, client):
    emb = create_filled(client)
    client.save_all("save")
    code = f"""
        import sys, numpy as np, sparsekv as skv
        kv = skv.connect(sys.argv[1], shared_memory=False)
        try:
            kv["emb"].push(np.arange(64), np.full(64, {GRADIENT}))
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        input()
        kv.load_all("save")
        print("loaded", flush=True)
        input()
    """
    with Proxies(servers) as proxies:
        for proxy in proxies:
            proxy.hold_at(PUSH)
        with started(python_command(code, proxies.addresses), stdin=subprocess.PIPE) as trainer:
            links = [proxy.held() for proxy in proxies]
            trainer.send_signal(signal.SIGINT)
            assert trainer.stdout.readline() == "interrupted\n"
            for link in links:
                link.hang_up_on_client()
            print(file=trainer.stdin, flush=True)
            assert trainer.stdout.readline() == "loaded\n"
            for link in links:
                link.deliver_late()
    assert values(emb) == {1}


def test_a_save_reports_the_half_push_of_a_dead_writer(servers, client, tmp_path, record_property):
    emb = create_filled(client, value=0)
    assert client.save_all("save").partial_writes == 0
    code = f"""
        import sys, numpy as np, sparsekv as skv
        kv = skv.connect(sys.argv[1], shared_memory=False)
        kv["emb"].push(np.arange(64), np.full(64, {GRADIENT}))
    """
    with Proxies(servers) as proxies:
        proxies[1].hold_at(PUSH)
        with started(python_command(code, proxies.addresses)):
            proxies[1].held()
            wait_until(lambda: len(values(emb)) == 2)

    start = time.monotonic()
    assert client.save_all("save").partial_writes == 1
    record_property("seconds", time.monotonic() - start)
    assert {row[0] for row in saved(tmp_path / "save").values()} == {0, -GRADIENT}
    # The next save does not wait for that writer again.
    assert client.save_all("save").partial_writes == 0


@pytest.mark.parametrize("mode", ["plain", "async", "sync"])
def test_occurrences_count_from_the_push_after_another_client_turns_min_count_on(
    servers, client, mode
):
    create_filled(client)
    with contextlib.ExitStack() as stack:
        kv = stack.enter_context(skv.connect(servers.addresses))
        if mode != "plain":
            kv = stack.enter_context(skv.Communicator(kv, mode, rank=0, world_size=1))
        emb = kv["emb"]

        def push(keys):
            emb.push(keys, -np.ones((len(keys), 1)))
            if mode != "plain":
                kv.flush()

        push(KEYS)
        client["emb"].configure(admission=skv.MinCount(3))
        thrice, twice = KEYS + 100, KEYS + 200
        push(np.concatenate([np.repeat(thrice, 3), np.repeat(twice, 2)]))
        assert client["emb"].contains(thrice).all()
        assert not client["emb"].contains(twice).any()
        push(twice)
        assert client["emb"].contains(twice).all()


def test_a_client_follows_a_variable_that_another_has_replaced(servers, client):
    emb = create_filled(client)
    with skv.connect(servers.addresses) as other:
        other.drop("emb")
        other.create_sparse("emb", 3, **PLAIN_SGD)
        emb.push(KEYS, -np.ones((len(KEYS), 3)))
        assert emb.pull(KEYS).tolist() == [[1, 1, 1]] * len(KEYS)
        other.drop("emb")
    with pytest.raises(skv.UnknownVariableError):
        emb.pull(KEYS)
