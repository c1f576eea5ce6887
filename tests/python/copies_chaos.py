"""Faults in a real cluster under etcd. test_copies.py runs it in a network of its own.

Each server has a further network namespace, and this one routes between them.
"""

import collections
import contextlib
import itertools
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import sparsekv as skv
from copies_support import Cluster, Etcd, poll
from support import PLAIN_SGD, run, started

ROUTER = "10.9.0.1"
KEYS = 3000
SUMMERS = 4


def ip(command, prefix=()):
    run([*prefix, "ip", *command.split()])


def add_machine(number, held):
    """Returns the machine's address, and what to put before a command to run it there."""
    holder = held.enter_context(started(["unshare", "--net", "sh", "-c", "echo; exec sleep inf"]))
    holder.stdout.readline()
    there, address = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], f"10.9.0.{10 + number}"
    ip(f"link add name m{number} up type veth peer name eth netns {holder.pid}")
    ip(f"route add {address} dev m{number} src {ROUTER}")
    for command in (
        "link set lo up",
        "link set eth up",
        f"address add {address} dev eth",
        f"route add default via {ROUTER} dev eth onlink",
    ):
        ip(command, there)
    return address, there


@contextlib.contextmanager
def blocked(*rules):
    for rule in rules:
        ip(f"rule add {rule} blackhole pref 1")
    yield
    for rule in rules:
        ip(f"rule del {rule} blackhole pref 1")


@contextlib.contextmanager
def until_undone(do, undo):
    do()
    yield
    undo()


def host(server):
    return server.address.split(":")[0]


class Faults:
    """Each public method is one kind of fault, which lasts for a `with` block."""

    def __init__(self, etcd, choose):
        self._etcd, self._choose = etcd, choose

    def kill(self, server, partner):
        return until_undone(server.kill, server.start)

    def kill_and_wipe(self, server, partner):
        return until_undone(server.wipe, server.start)

    def freeze(self, server, partner):
        return until_undone(server.freeze, server.thaw)

    def cut_off(self, server, partner):
        return blocked(f"from {host(server)}", f"to {host(server)}")

    def cut_off_one_way(self, server, partner):
        return blocked(f"{self._choose(['from', 'to'])} {host(server)}")

    def cut_from_partner_one_way(self, server, partner):
        return blocked(f"from {host(server)} to {host(partner)}")

    def etcd_down(self, server, partner):
        return until_undone(self._etcd.kill, self._etcd.start)

    @contextlib.contextmanager
    def kill_while_etcd_is_down(self, server, partner):
        self._etcd.kill()
        server.wipe()
        self._etcd.start()
        yield
        server.start()

    @contextlib.contextmanager
    def kill_both_and_start_one(self, server, partner):
        self._etcd.kill()
        server.kill()
        partner.kill()
        self._etcd.start()
        partner.start()
        yield
        server.start()


class Clients:
    def __init__(self, cluster):
        self.cluster, self.stop = cluster, threading.Event()
        self.steps = [0] * (SUMMERS + 1)

    def add_up(self, number):
        """Each client has a column of its own, in rows that all of them share."""
        generator, sums = np.random.default_rng(number), np.zeros(KEYS)
        with self.cluster.connect(timeout=200) as kv:
            emb = kv.create_sparse("sums", SUMMERS, **PLAIN_SGD)
            while not self.stop.wait(0.005):
                keys = generator.integers(0, KEYS, 200)
                emb.push(keys, np.tile(-np.eye(SUMMERS)[number], (200, 1)))
                np.add.at(sums, keys, 1)
                assert (emb.pull(keys)[:, number] == sums[keys]).all()
                self.steps[number] += 1
            assert (emb.pull(range(KEYS))[:, number] == sums).all()

    def train(self):
        generator = np.random.default_rng(9)
        with self.cluster.connect(timeout=200) as kv, skv.LargeScaleKV() as undisturbed:
            both = [s.create_sparse("adam", 8, optimizer=skv.Adam()) for s in (kv, undisturbed)]
            while not self.stop.wait(0.005):
                keys, target = generator.integers(0, KEYS, 200), generator.normal(size=(200, 8))
                for emb in both:
                    emb.push(keys, emb.pull(keys) - target)
                self.steps[-1] += 1
            ours, theirs = (emb.pull(range(KEYS)).tobytes() for emb in both)
            assert ours == theirs


def main(root, count):
    os.environ["SPARSEKV_TOKEN"] = "chaos"
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    ip(f"address add {ROUTER} dev lo")
    # Rules that come after the local table would not stop the packets for this namespace.
    ip("rule add table local pref 100")
    ip("rule del table local pref 0")
    chance = random.Random(os.environ.get("SPARSEKV_TORTURE", "1"))
    with contextlib.ExitStack() as held:
        etcd = held.enter_context(Etcd(root, host=ROUTER))
        flags = ["--test-log-bytes", 2_000_000, "--test-resident-rows", 2500]
        cluster = held.enter_context(Cluster(root, etcd, count=2, flags=flags))
        for number in range(5):
            address, there = add_machine(number, held)
            cluster.add(host=address, prefix=there)
        clients, pool = Clients(cluster), held.enter_context(ThreadPoolExecutor(SUMMERS + 1))
        held.callback(clients.stop.set)
        running = [pool.submit(clients.add_up, n) for n in range(SUMMERS)]
        running.append(pool.submit(clients.train))

        def await_progress():
            wanted = [steps + 3 for steps in clients.steps]
            poll(lambda: np.greater(clients.steps, wanted).all() or any(r.done() for r in running))
            return [each.result() for each in running if each.done()]

        faults, pauses = Faults(etcd[0], chance.choice), collections.defaultdict(list)
        kinds = [name for name in vars(Faults) if not name.startswith("_")]
        for kind in itertools.islice(itertools.cycle(kinds), count):
            cluster.until_healthy()
            share = chance.randrange(2)
            pair = [cluster.having(role, share) for role in ("primary", "backup")]
            with getattr(faults, kind)(*(pair if chance.random() < 0.7 else pair[::-1])):
                began = time.monotonic()
                await_progress()
                pauses[kind].append(time.monotonic() - began)
        cluster.until_healthy()
        await_progress()
        clients.stop.set()
        for each in running:
            each.result()
        assert not any("rebuilt" in server.log() for server in cluster)
    for kind, seconds in pauses.items():
        print(f"{kind}: {len(seconds)} times, longest pause {max(seconds):.1f} s")
    print(f"{sum(clients.steps)} steps; nothing was lost or doubled")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
