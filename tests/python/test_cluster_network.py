"""Servers that move, and connections that die without a word."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import sparsekv as skv
from cluster_support import AT_LENGTH, KEYS, ONES, Proxies, create_filled, values
from sparsekv._collectives import join_group
from support import ROOT, isolated, python_command, run, wait_until

MOVE = """
    import socket, subprocess, sys, time
    from concurrent.futures import ThreadPoolExecutor
    from pathlib import Path
    import numpy as np, sparsekv as skv
    from support import PLAIN_SGD, Servers

    root, seconds_away, timeout = Path(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
    hosts = root / "hosts"
    hosts.write_text("127.0.0.2 mover.test\\n")
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    with Servers(root, 2) as servers, ThreadPoolExecutor(1) as pool:
        mover = servers[1]
        port = int(mover.address.split(":")[1])
        kv = skv.connect([servers[0].address, f"mover.test:{port}"], timeout=timeout)
        emb, keys = kv.create_sparse("emb", 1, **PLAIN_SGD), np.arange(64)
        emb.push(keys, -np.ones(64))
        mover.kill()
        back_at = time.monotonic() + seconds_away
        push = pool.submit(emb.push, keys, -np.ones(64))
        # Let the client try the old address, so that it has that answer to forget.
        with socket.create_server(("127.0.0.2", port)) as old:
            old.settimeout(timeout)
            old.accept()[0].close()
        time.sleep(max(0, back_at - time.monotonic()))

        hosts.write_text("127.0.0.3 mover.test\\n")
        mover.address = f"127.0.0.3:{port}"
        mover.start()
        start = time.monotonic()
        push.result()
        print(time.monotonic() - start)
        assert (emb.pull(keys) == 2).all()
"""


# By itself, gRPC looks a name up at most every 30 s. Both cases end before its next look-up.
def test_a_server_returns_under_its_name_at_a_new_address(tmp_path, record_property):
    seconds_away, timeout = (46, 60) if AT_LENGTH else (0, 20)
    command = ["unshare", "--mount", *python_command(MOVE, tmp_path, seconds_away, timeout)]
    record_property("seconds", float(run(isolated(command), cwd=ROOT / "tests/python").stdout))


def test_a_silently_dead_connection_is_replaced(servers, record_property):
    with (
        Proxies(servers) as proxies,
        skv.connect(proxies.addresses, timeout=30, shared_memory=False) as kv,
    ):
        emb = create_filled(kv)
        proxies[1].go_silent()
        start = time.monotonic()
        emb.push(KEYS, -ONES)
        record_property("seconds", time.monotonic() - start)
        assert values(emb) == {2}


def test_a_collective_that_only_one_member_finished_outlasts_a_restart(servers, client):
    with (
        Proxies(servers) as proxies,
        skv.connect(proxies.addresses) as far,
        ThreadPoolExecutor() as pool,
    ):
        first, second = (
            join_group(kv, "g", "", rank, 2, 60) for rank, kv in enumerate([client, far])
        )
        proxies[0].hold_at(b"the second's part")
        late = pool.submit(second.all_gather, b"the second's part", None)
        link = proxies[0].held()
        # Its first request delivers its part, and the one that asks for the result is held up.
        proxies[0].hold_at(b"the second's part")
        arrived, link.released = link.released, threading.Event()
        arrived.set()
        wait_until(lambda: proxies[0]._marker is None)
        both = first.all_gather(b"the first's", None)
        servers[0].kill()
        servers[0].start()
        assert late.result() == both == [b"the first's", b"the second's part"]
        first.leave()
        second.leave()
