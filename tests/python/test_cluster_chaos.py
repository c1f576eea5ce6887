"""Pushes, changes and saves that overlap at random. `./dev torture` runs these at length."""

import collections
import contextlib
import os
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsekv as skv
from cluster_support import AT_LENGTH, KEYS, ONES, common_catalog, create_filled, status_of, values
from support import PLAIN_SGD, Servers, python_command, saved, started

SEED = int(os.environ.get("SPARSEKV_TORTURE", 1))
SUMMED_KEYS = 5000
SCRATCH = ["a", "b", "c"]


class Chaos:
    """Every push to "sums" is counted. The scratch variables come and go, but each push to one has
    all of KEYS, so its rows differ only if a change or a save has split a push."""

    def __init__(self, root, servers):
        self.root, self.servers = root, servers
        self.stopped = threading.Event()

    def act(self, kv, rng, counts, save):
        """Makes one random call, and returns its kind."""
        kinds = ["sum", "push", "create", "drop", "configure", "load", "save"]
        [kind] = rng.choices(kinds, [10, 10, 2, 1, 3, 1, 1])
        name, expiry = rng.choice(SCRATCH), skv.Idle(rng.randrange(1, 9))
        if kind == "sum":
            keys = rng.choices(range(SUMMED_KEYS), k=200)
            kv["sums"].push(keys, -np.ones(len(keys)))
            np.add.at(counts, keys, 1)
        elif kind == "push":
            kv[name].push(KEYS, -ONES)
        elif kind == "create":
            with contextlib.suppress(skv.ArgumentError):  # It exists, with another optimizer.
                kv.create_sparse(name, 1, **PLAIN_SGD)
        elif kind == "drop":
            kv.drop(name)
        elif kind == "configure":
            kv["sums"].configure(expiry=expiry)
            optimizer = skv.SGD(rng.randrange(1, 4), momentum=rng.choice([0, 0.5]))
            kv[name].configure(optimizer=optimizer)
        elif kind == "load":
            kv.load(name, "start", source="filled")
        elif not self.save(kv, name, save):
            return "aborted save"
        return kind

    def save(self, kv, name, directory):
        try:
            report = kv.save(name, directory)
        except skv.Error as error:
            if "restart" not in str(error):
                raise
            return False
        assert report.partial_writes == 0
        rows = saved(self.root / directory, name)
        assert len(rows) in (0, len(KEYS)) and len({row[0] for row in rows.values()}) <= 1
        return True

    def client(self, number):
        rng = random.Random(SEED * 10 + number)
        counts, done = np.zeros(SUMMED_KEYS), collections.Counter()
        with skv.connect(self.servers.addresses, timeout=120) as kv:
            while not self.stopped.is_set():
                # Another client may have dropped the variable.
                with contextlib.suppress(skv.UnknownVariableError):
                    done[self.act(kv, rng, counts, f"save-{number}")] += 1
        return counts, done

    def kill_servers(self):
        rng, kills = random.Random(SEED), 0
        while not self.stopped.wait(rng.uniform(0.5, 3)):
            victim = rng.choice(self.servers)
            victim.kill()
            victim.start()
            kills += 1
        return kills

    def kill_clients(self):
        """Kills clients that do nothing but changes, so that the others must finish or undo one."""
        code = """
            import sys, sparsekv as skv
            kv = skv.connect(sys.argv[1], timeout=120)
            print(flush=True)
            while True:
                kv.load("a", "start", source="filled")
                kv["sums"].configure(expiry=skv.Idle(20))
                kv["sums"].configure(expiry=skv.Idle(21))
        """
        kills = 0
        while not self.stopped.wait(20 if kills else 1):
            with started(python_command(code, self.servers.addresses)) as changer:
                changer.stdout.readline()
                self.stopped.wait(1)
                assert changer.poll() is None
            kills += 1
        return kills


@pytest.mark.timeout(900)
def test_catalogs_agree_and_sums_are_exact_after_random_changes_and_kills(tmp_path):
    with Servers(tmp_path, 3) as servers, ThreadPoolExecutor(6) as pool:
        with skv.connect(servers.addresses) as kv:
            kv.create_sparse("sums", 1, **PLAIN_SGD)
            create_filled(kv, "filled")
            kv.save_all("start")
        chaos = Chaos(tmp_path, servers)
        clients = [pool.submit(chaos.client, number) for number in range(4)]
        killers = [pool.submit(chaos.kill_servers), pool.submit(chaos.kill_clients)]
        for job in [*clients, *killers]:
            job.add_done_callback(lambda _: chaos.stopped.set())
        chaos.stopped.wait(300 if AT_LENGTH else 10)
        chaos.stopped.set()
        counts, done = zip(*(client.result() for client in clients), strict=True)
        print("\ncalls:", dict(sum(done, collections.Counter())))
        print("kills of servers and of clients:", [killer.result() for killer in killers])

        with skv.connect(servers.addresses) as kv:
            assert sum(counts).any()
            np.testing.assert_array_equal(kv["sums"].pull(range(SUMMED_KEYS)).ravel(), sum(counts))
            for name in set(SCRATCH) & set(kv):
                assert len(values(kv[name])) == 1
            assert common_catalog(servers).keys() == set(kv)
        assert status_of(servers.addresses)["healthy"]


# Prints the longest that a push took to be acknowledged, each time that it reads a line.
TRAINER = """
    import select, sys, time, numpy as np, sparsekv as skv
    kv = skv.connect(sys.argv[1])
    with skv.Communicator(kv, "async", rank=int(sys.argv[2]), world_size=2, job="job") as trainer:
        emb, pushes, longest = trainer["emb"], 0, 0
        while True:
            start = time.monotonic()
            emb.push(np.arange(64), -np.ones(64))
            trainer.flush()
            pushes, longest = pushes + 1, max(longest, time.monotonic() - start)
            if select.select([sys.stdin], [], [], 0)[0]:
                print(pushes, longest, flush=True)
                if not sys.stdin.readline():
                    break
                longest = 0
"""


def test_no_save_holds_half_of_an_async_push(tmp_path):
    saves = 200 if AT_LENGTH else 20
    with contextlib.ExitStack() as stack:
        servers = stack.enter_context(Servers(tmp_path, 3))
        kv = stack.enter_context(skv.connect(servers.addresses))
        emb = create_filled(kv, value=0)
        commands = [python_command(TRAINER, servers.addresses, rank) for rank in range(2)]
        trainers = [stack.enter_context(started(each, stdin=subprocess.PIPE)) for each in commands]

        def report(last=False):
            for trainer in trainers:
                trainer.stdin.close() if last else print(file=trainer.stdin, flush=True)
            return np.array([trainer.stdout.readline().split() for trainer in trainers], float)

        report()
        start = time.monotonic()
        for number in range(saves):
            assert kv.save_all(f"save-{number}").partial_writes == 0
        seconds = time.monotonic() - start
        pushes, longest = report(last=True).T
        print(f"\n{saves} saves in {seconds:.1f} s; the slowest push took {max(longest):.3f} s")
        assert values(emb) == {sum(pushes)}

    sums = [{row[0] for row in saved(tmp_path / f"save-{n}").values()} for n in range(saves)]
    assert all(len(each) == 1 for each in sums)
    assert min(sums[0]) < min(sums[-1])
