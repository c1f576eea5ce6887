"""What copies cost, and how long a failover takes. Every server and etcd share this machine."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import sparsekv as skv
from bench.figures import Cell, compare
from tests.python.copies_support import Cluster, Etcd, poll

ROWS = 1_000_000
DIM = 16
BATCH = 4096
SEEDED_ROWS = 8_000_000
SATURATED_SECONDS = 20 * 60


@contextlib.contextmanager
def filled_cluster(
    copies: int, servers: int, rows: int = ROWS, count: int = 1
) -> Iterator[tuple[Cluster, skv.Client]]:
    with (
        tempfile.TemporaryDirectory() as root,
        Etcd(root) as etcd,
        Cluster(Path(root), etcd, count, copies, flags=["--memory", "3GiB"]) as cluster,
    ):
        for _ in range(servers):
            cluster.add()
        with cluster.connect() as kv:
            emb = kv.create_sparse("emb", DIM)
            for keys in np.arange(rows).reshape(-1, 100_000):
                emb.push(keys, np.ones((len(keys), DIM), np.float32))
            if servers >= copies:
                cluster.until_healthy()
            yield cluster, kv


def _calls(kv: skv.Client, push: bool) -> Iterator[None]:
    emb, gradients = kv["emb"], np.full((BATCH, DIM), 0.01, np.float32)
    for keys in itertools.cycle(np.random.default_rng(0).integers(0, ROWS, (256, BATCH))):
        emb.push(keys, gradients) if push else emb.pull(keys)
        yield


@contextlib.contextmanager
def training(kv: skv.Client) -> Iterator[list[float]]:
    """Pushes in the background, and lists the times at which the pushes end."""
    ended, stop = [time.monotonic()], threading.Event()

    def train() -> None:
        for _ in _calls(kv, push=True):
            ended.append(time.monotonic())
            if stop.is_set():
                return

    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(train)
        try:
            yield ended
        finally:
            stop.set()
        trainer.result()


def _cpu_seconds(cluster: Cluster) -> float:
    """Of the servers and this client."""
    fields = [Path(f"/proc/{each.process.pid}/stat").read_text().split() for each in cluster]
    ticks = sum(int(each[13]) + int(each[14]) for each in fields)
    return ticks / os.sysconf("SC_CLK_TCK") + time.process_time()


def _rate(kv: skv.Client, push: bool, clock: Callable[[], float]) -> float:
    calls, count = _calls(kv, push), 0
    next(calls)
    began, end = clock(), time.monotonic() + 2
    while time.monotonic() < end:
        next(calls)
        count += BATCH
    return count / (clock() - began) / 1e6


def _pause(cluster: Cluster, kv: skv.Client, fault: str) -> float:
    cluster.until_healthy()
    primary = cluster.having("primary")
    with training(kv) as ended:
        time.sleep(0.5)
        getattr(primary, fault)()
        enough = len(ended) + 10
        poll(lambda: len(ended) > enough)
    primary.thaw() if fault == "freeze" else primary.start()
    return float(np.diff(ended).max())


def _seeding() -> list[Cell]:
    with filled_cluster(2, 1, SEEDED_ROWS) as (cluster, kv):
        backup = cluster.add()
        cluster.until_healthy()

        def seed() -> float:
            backup.wipe()
            before = backup.log().count("now backup")
            with training(kv):
                began = time.monotonic()
                backup.start()
                # Asking for the status again and again would take much of a core.
                poll(lambda: backup.log().count("now backup") > before)
                return SEEDED_ROWS / (time.monotonic() - began) / 1e6

        def save() -> float:
            began = time.monotonic()
            kv.save_all(cluster.root / "save")
            return SEEDED_ROWS / (time.monotonic() - began) / 1e6

        sides = {"Seeding under load": seed, "A save": save}
        return compare("Millions of rows a second", "8M rows", sides, 3, 0.15, 0.4)


def measure() -> Iterator[Cell]:
    with filled_cluster(2, 2) as (two, kv_two), filled_cluster(1, 1) as (one, kv_one):
        sides = {"Two copies": (two, kv_two), "One": (one, kv_one)}
        table = "Millions of keys"
        pushes = {
            name: partial(_rate, kv, True, partial(_cpu_seconds, cluster))
            for name, (cluster, kv) in sides.items()
        }
        yield from compare(table, "Pushed in a second of CPU", pushes, 5, 0.35, 0.45)
        pulls = {name: partial(_rate, kv, False, time.monotonic) for name, (_, kv) in sides.items()}
        yield from compare(table, "Pulled in a second", pulls, 5, 0.95, 1)
        for line, fault, most, aim in ("Killed", "kill", 2, 0.5), ("Frozen", "freeze", 5, 3):
            pauses = [_pause(two, kv_two, fault) for _ in range(5)]
            yield Cell("A trainer's pause", f"{line} primary", "Seconds", pauses, None, most, aim)
    yield from _seeding()


def while_saturated() -> Iterator[Cell]:
    with filled_cluster(2, 2) as (cluster, kv), contextlib.ExitStack() as held:
        before = cluster.status()["epoch"]
        for _ in range(2 * len(os.sched_getaffinity(0))):
            spinner = held.enter_context(subprocess.Popen([sys.executable, "-c", "while True: 0"]))
            held.callback(spinner.kill)
        with training(kv):
            time.sleep(SATURATED_SECONDS)
        changes = cluster.status()["epoch"] - before
    yield Cell("With every core busy", "Twenty minutes", "Changes of the map", [changes], at_most=0)
