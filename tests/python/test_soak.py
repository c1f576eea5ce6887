"""Spilling, saves, shrinks and kills together, for long enough that a leak would show."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import sparsekv as skv
from support import PLAIN_SGD, Servers, cli

KEYS, DIM, BATCH = 500_000, 64, 2048
IDLE_PERIODS, KEYS_A_PERIOD = 4, 5000
PATTERN = np.arange(DIM, dtype=np.float32) % 3 + 1


def usage(pid):
    """A process's resident memory in MiB, and its count of open files."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir(f"/proc/{pid}/fd"))


def disk_mib(root):
    sizes = {}
    for directory, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(Path(directory, name))
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values()) / 2**20


def unless_killed(call):
    """Whether a save or shrink finished. A server's restart aborts it."""
    try:
        call()
    except skv.Error as error:
        if type(error) is not skv.Error:
            raise
        return False
    return True


class Soak:
    """Each job is paced, so that the load is the same early and late."""

    def __init__(self, root, servers, client):
        self.root, self.servers, self.client = root, servers, client
        self.sums = client.create_sparse("sums", DIM, **PLAIN_SGD)
        self.stream = client.create_sparse("stream", 8, expiry=skv.Idle(IDLE_PERIODS))
        self.stopped = threading.Event()
        self.samples = []
        for keys in np.arange(KEYS).reshape(-1, 10_000):
            self.sums.add(keys, np.zeros((len(keys), DIM)))

    def every(self, seconds):
        return itertools.takewhile(lambda _: not self.stopped.wait(seconds), itertools.count(1))

    def push(self, seed):
        rng, counts = np.random.default_rng(seed), np.zeros(KEYS, np.int64)
        for _ in self.every(0.1):
            keys = (KEYS * rng.random(BATCH) ** 3).astype(np.int64)
            self.sums.push(keys, np.tile(PATTERN, (BATCH, 1)))
            np.add.at(counts, keys, 1)
        return counts

    def shrink(self):
        for period in self.every(2):
            keys = period * KEYS_A_PERIOD + np.arange(KEYS_A_PERIOD)
            self.stream.push(keys, np.ones((KEYS_A_PERIOD, 8)))
            while not unless_killed(lambda now=period: self.stream.shrink(now=now)):
                pass
            assert len(self.stream) == KEYS_A_PERIOD * min(period, IDLE_PERIODS - 1)
        return period

    def save(self, seconds):
        saves = 0
        for _ in self.every(seconds):
            incremental = saves % 3 != 0
            saves += unless_killed(lambda i=incremental: self.client.save_all("s", incremental=i))
            if saves:
                cli("verify", self.root / "s")
        return saves

    def kill(self, seconds):
        """Kills and restarts servers, except the last, whose leaks a restart would hide."""
        for kills in self.every(seconds):
            victim = self.servers[kills % 2]
            victim.kill()
            victim.start()
        return kills

    def watch(self):
        for _ in self.every(0.5):
            spared = usage(self.servers[-1].process.pid)
            self.samples.append((*spared, *usage(os.getpid()), disk_mib(self.root)))

    def run(self, seconds, seconds_between_saves):
        with ThreadPoolExecutor(6) as pool:
            jobs = [
                *(pool.submit(self.push, seed) for seed in range(2)),
                pool.submit(self.shrink),
                pool.submit(self.save, seconds_between_saves),
                pool.submit(self.kill, 1.3 * seconds_between_saves),
                pool.submit(self.watch),
            ]
            for job in jobs:
                job.add_done_callback(lambda _: self.stopped.set())
            self.stopped.wait(seconds)
            self.stopped.set()
        first, second, shrinks, saves, kills, _ = (job.result() for job in jobs)
        counts = first + second
        print(f"\n{counts.sum() // BATCH} pushes, {shrinks} shrinks, {saves} saves, {kills} kills")

        for keys in np.arange(KEYS).reshape(-1, 10_000):
            np.testing.assert_array_equal(self.sums.pull(keys), -np.outer(counts[keys], PATTERN))
        stats = self.client.stats().variables["sums"]
        assert stats.rows == KEYS > stats.rows_in_memory
        return np.array(self.samples)


def soak(root, seconds, seconds_between_saves):
    with (
        Servers(root, 3, "--memory", "32MiB") as servers,
        skv.connect(servers.addresses, timeout=300) as client,
    ):
        return Soak(root, servers, client).run(seconds, seconds_between_saves)


@pytest.mark.unsanitized
def test_sums_are_exact_after_a_short_soak(tmp_path):
    assert len(soak(tmp_path, 8, 2)) > 0


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_sums_are_exact_and_use_is_level_after_twenty_minutes(tmp_path):
    samples = soak(tmp_path, 1200, 20)
    # A save keeps its parts open until they are synced, so a server's peak of descriptors follows
    # the disk's speed. A leak raises their median.
    measures = {
        "server MiB": np.max,
        "server descriptors": np.median,
        "client MiB": np.max,
        "client descriptors": np.max,
        "disk MiB": np.max,
    }
    grown = []
    for (name, measure), column in zip(measures.items(), samples.T, strict=True):
        quarters = [measure(quarter) for quarter in np.array_split(column, 4)]
        print(f"{name:20} {measure.__name__:6} of each quarter:", *map(round, quarters))
        if quarters[-1] > 1.15 * max(quarters[:2]) + 4:
            grown.append(name)
    assert not grown
