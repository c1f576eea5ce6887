"""Resizes and drains of clusters under etcd, while clients go on."""

import contextlib
import itertools
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsekv as skv
from cluster_support import AT_LENGTH, KEYS, ONES, create_filled, values
from copies_support import Cluster, Etcd, poll
from support import COMMAND, PLAIN_SGD, Servers, cli, contents, run, saved, started

SPILLING = ["--test-resident-rows", 1500, "--test-log-bytes", 2_000_000]
ROWS = 4000


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as members:
        yield members


@pytest.fixture
def five(tmp_path, etcd):
    """Two shares of one copy, and three spares."""
    with Cluster(tmp_path, etcd, count=2, copies=1, flags=SPILLING) as cluster:
        yield cluster.fill(5)


class Workers:
    """Threads that each run a generator, which yields after every step, until the block ends."""

    def __init__(self, *workers):
        self.steps, self._stop = [0] * len(workers), threading.Event()
        self._pool = ThreadPoolExecutor(len(workers))
        self._running = [self._pool.submit(self._run, *each) for each in enumerate(workers)]

    def _run(self, number, worker):
        for _ in worker(self._stop):
            self.steps[number] += 1

    def await_progress(self):
        wanted = [steps + 3 for steps in self.steps]
        poll(lambda: np.greater(self.steps, wanted).all() or any(r.done() for r in self._running))
        assert not [each.result() for each in self._running if each.done()]

    def __enter__(self):
        self.await_progress()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._pool.shutdown()
        for each in self._running:
            each.result()


def adding_up(cluster, column, columns, mode=None):
    """A worker that keeps its own sums, in its column of rows that all workers share."""

    def work(stop):
        generator, sums = np.random.default_rng(column), np.zeros(ROWS)
        with cluster.connect(timeout=200) as kv:
            ranks = {"rank": column, "world_size": columns}
            with (
                skv.Communicator(kv, mode, **ranks) if mode else contextlib.nullcontext(kv) as store
            ):
                emb = store.create_sparse("sums", columns, **PLAIN_SGD)
                while not stop.wait(0.005):
                    keys = generator.integers(0, ROWS, 200)
                    emb.push(keys, np.tile(-np.eye(columns)[column], (200, 1)))
                    np.add.at(sums, keys, 1)
                    if mode:
                        store.step()
                    else:
                        assert (emb.pull(keys)[:, column] == sums[keys]).all()
                    yield
            assert (kv["sums"].pull(range(ROWS))[:, column] == sums).all()

    return work


def resize_in_turn(cluster, workers, counts=(3, 5, 2)):
    for count in counts:
        cli("resize", f"grpc://{cluster.addresses}", "--count", count)
        workers.await_progress()
        assert cluster.until_healthy()["count"] == count


def same_saves(tmp_path, *stores):
    for number, store in enumerate(stores):
        store.save_all(tmp_path / f"compared-{number}")
    assert cli("diff", tmp_path / "compared-0", tmp_path / "compared-1").returncode == 0


HARD_SPEC = {"optimizer": skv.Adam(), "admission": skv.MinCount(2), "expiry": skv.Idle(3)}
HARD_SPEC |= {"dtype": "float16", "seed": 1}


def test_a_trainer_gets_the_same_bits_through_growing_and_shrinking(tmp_path, five):
    def train(stop):
        generator = np.random.default_rng(0)
        with five.connect() as kv, skv.LargeScaleKV() as undisturbed:
            both = [store.create_sparse("emb", 8, **HARD_SPEC) for store in (kv, undisturbed)]
            dense = [store.create_dense("w", np.zeros((50, 300))) for store in (kv, undisturbed)]
            for step in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
                keys, target = generator.integers(0, 20_000, 400), generator.normal(size=(400, 8))
                for emb, weights in zip(both, dense, strict=True):
                    emb.push(keys, emb.pull(keys) - target)
                    weights.push(np.full((50, 300), step % 7))
                    if step % 20 == 0:
                        emb.shrink()
                yield
            assert kv.stats().variables["emb"].waiting_keys > 0
            same_saves(tmp_path, kv, undisturbed)

    with Workers(train) as workers:
        resize_in_turn(five, workers)


def test_sync_trainers_get_the_same_bits(tmp_path, five):
    def trainer(connect, rank, last_step, results):
        def train(stop):
            generator = np.random.default_rng(rank)
            with connect() as kv, skv.Communicator(kv, "sync", rank=rank, world_size=2) as comm:
                emb = comm.create_sparse("emb", 4, **HARD_SPEC)
                for step in itertools.count():
                    keys = generator.integers(0, ROWS, 100)
                    emb.push(keys, emb.pull(keys) + generator.normal())
                    comm.step()
                    if rank == 0:
                        # Decide once, so that both trainers stop after the same step.
                        is_last = step == last_step or stop.is_set()
                        for each in range(2):
                            comm.send(each, b"", tag=int(is_last))
                    comm.barrier()
                    if comm.receive().tag:
                        break
                    yield
                results[rank] = step, emb.pull(range(ROWS)).tobytes()

        return train

    resized, undisturbed = {}, {}
    with Workers(*(trainer(five.connect, rank, None, resized) for rank in range(2))) as workers:
        resize_in_turn(five, workers)
    with Servers(tmp_path / "plain", 1) as plain, ThreadPoolExecutor() as pool:

        def train(rank):
            work = trainer(lambda: skv.connect(plain.addresses), rank, resized[0][0], undisturbed)
            return list(work(threading.Event()))

        list(pool.map(train, range(2)))
    assert resized == undisturbed


@pytest.mark.parametrize("mode", ["async", "half_async"])
def test_four_trainers_keep_exact_sums(five, mode):
    with Workers(*(adding_up(five, rank, 4, mode) for rank in range(4))) as workers:
        resize_in_turn(five, workers)


def test_a_geo_trainer_a_scan_and_unread_mail_carry_on(five):
    with five.connect() as kv, skv.HeterClient(kv, rank=0) as first:
        with skv.HeterClient(kv, rank=1) as second:
            wide = kv.create_sparse("wide", 4096)
            wide.push(range(1500), np.ones((1500, 4096)))
            scan = wide.scan()
            scanned = list(next(scan)[0])
            first.send_forward({"x": [1]})
            with skv.Communicator(kv, "geo") as comm:
                emb = comm.create_sparse("emb", 1, **PLAIN_SGD)
                for count in 3, 1:
                    emb.push(KEYS, -ONES)
                    comm.step()
                    kv.resize(count)
                    scanned += list(next(scan)[0])
            assert second.receive_forward() is not None
            first.stop()
        assert values(kv["emb"]) == {2}
        assert sorted(scanned + [key for keys, _ in scan for key in keys]) == list(range(1500))


HALF_DONE_WRITER = """
import sys, numpy as np, sparsekv as skv
emb = skv.connect(sys.argv[1], timeout=200)["emb"]
emb.push([0], [[0]])
print(flush=True)
input()
try:
    emb.push(range(1000), -np.ones((1000, 1)))
except skv.Error as error:
    print(error)
"""


def test_a_frozen_writer_that_wakes_during_the_switch_is_whole_or_told(five):
    with five.connect() as kv, ThreadPoolExecutor() as pool:
        emb = kv.create_sparse("emb", 1, **PLAIN_SGD)
        first, second = five.having("primary", 0), five.having("primary", 1)
        command = [sys.executable, "-c", HALF_DONE_WRITER, five.addresses]
        with started(command, stdin=subprocess.PIPE) as writer:
            writer.stdout.readline()
            second.kill()
            logged = sum(file.stat().st_size for file in first.directory.glob("log/*.log"))
            print(file=writer.stdin, flush=True)
            poll(lambda: sum(f.stat().st_size for f in first.directory.glob("log/*.log")) > logged)
            writer.send_signal(signal.SIGSTOP)
            second.start()
            resizing = pool.submit(kv.resize, 3)
            poll(lambda: "going on without 1 write" in first.log() or resizing.done())
            writer.send_signal(signal.SIGCONT)
            complaint = writer.communicate()[0]
            resizing.result()
        found = set(emb.pull(range(1000)).ravel())
        assert found == ({0, 1} if complaint else {1})
        assert not complaint or "only some servers" in complaint


def test_variables_are_created_changed_loaded_and_dropped_during_resizes(tmp_path, five):
    def churn(stop):
        with five.connect() as kv, skv.LargeScaleKV() as undisturbed:
            for turn in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                for store in kv, undisturbed:
                    emb = store.create_sparse(f"v{turn}", 4, seed=1)
                    emb.push(range(2000), np.ones((2000, 4)))
                    emb.configure(optimizer=[skv.Adam(), skv.Adagrad(0.5)][turn % 2])
                    if turn % 3 == 0:
                        store.save_all(tmp_path / f"save-{store is kv}")
                        emb.erase(range(1000))
                        store.load_all(tmp_path / f"save-{store is kv}")
                    emb.erase(range(0, 2000, 3))
                    if turn >= 2:
                        store.drop(f"v{turn - 2}")
                yield
            same_saves(tmp_path, kv, undisturbed)

    with Workers(churn) as workers:
        resize_in_turn(five, workers)


def test_an_incremental_save_after_a_resize_loads_whole(tmp_path, five):
    with five.connect() as kv:
        emb = create_filled(kv)
        kv.save_all(tmp_path / "save")
        kv.resize(3)
        for key in KEYS[:2]:
            emb.erase([key])
            emb.push(KEYS[2:], -ONES[2:])
            result = kv.save_all(tmp_path / "save", incremental=True)
            assert bool(result.fallbacks) == (key == KEYS[0])
        assert saved(tmp_path / "save") == contents(emb) == {key: [3] for key in KEYS[2:]}


def disk_bytes(server):
    with contextlib.suppress(FileNotFoundError):
        files = (each.stat() for each in server.directory.rglob("*"))
        return sum({each.st_ino: each.st_size for each in files}.values())
    return float("inf")


def peak_bytes(server):
    with open(f"/proc/{server.process.pid}/status") as status:
        return 1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1])


@pytest.mark.unsanitized
def test_servers_keep_their_budgets_and_give_back_what_has_left(tmp_path, etcd):
    flags = ["--memory", "256MiB"]
    with Cluster(tmp_path, etcd, count=1, copies=1, flags=flags) as cluster:
        [first], keys = cluster.fill(1), np.arange(400_000)
        with cluster.connect() as kv:
            emb = kv.create_sparse("emb", 256, **PLAIN_SGD)
            for part in keys.reshape(-1, 2000):
                emb.assign(part, np.tile(part[:, None], 256))
            peak, second = peak_bytes(first), cluster.add()
            kv.resize(2)
            poll(lambda: disk_bytes(first) < 0.7 * 1024 * len(keys))
            kv.resize(1)
            poll(lambda: disk_bytes(second) < 1 << 20)
            assert peak_bytes(first) < peak + (48 << 20)
            assert (emb.pull(keys[::97])[:, -1] == keys[::97]).all()


def test_copies_are_added_and_removed_and_a_resized_cluster_restarts(tmp_path, etcd):
    with Cluster(tmp_path, etcd, count=2, copies=1) as cluster, cluster.fill(6).connect() as kv:
        emb = create_filled(kv)
        kv.resize(copies=3)
        assert cluster.status()["healthy"]
        kv.resize(3, copies=2)
        emb.push(KEYS, -ONES)
        for share in range(3):
            lost = cluster.having("primary", share)
            lost.wipe()
            emb.push(KEYS, -ONES)
            lost.start()
        cluster.until_healthy()
        for action in "kill", "start":
            for server in cluster:
                getattr(server, action)()
        cluster.until_healthy()
        kv.resize(copies=1)
        poll(lambda: len(list(tmp_path.glob("server-*/**/recovery.json"))) == 3)
        assert values(emb) == {5}
        kv.resize(1)
        only = cluster.having("primary")
        for server in cluster:
            server.stop()
    assert saved(tmp_path) == saved(only.directory) == {key: [5] for key in KEYS}
    cli("verify", only.directory)
    (only.directory / "copy.json").unlink()
    with skv.LargeScaleKV(only.directory) as alone:
        assert values(alone["emb"]) == {5}


def test_a_resize_that_cannot_work_is_refused_before_anything_moves(tmp_path, etcd):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip("needs user namespaces")
    with Cluster(tmp_path, etcd, copies=1) as cluster, cluster.fill(1).connect() as kv:
        kv.create_sparse("emb", 1024).push(range(8000), np.ones((8000, 1024)))
        with pytest.raises(skv.Error, match=r"need 2 servers, and the cluster has 1 .* 1 more"):
            kv.resize(2)
        with pytest.raises(skv.Error, match="only copy of share 0"):
            kv.drain(cluster[0].address)
        with pytest.raises(skv.Error, match=f"no server at .* it has {cluster[0].address}"):
            kv.drain("127.0.0.2:1")
        (tmp_path / "server-1").mkdir()
        mount = 'mount -t tmpfs -o size=40m none "$0" && exec "$@"'
        small = cluster.add(prefix=[*unshare, "sh", "-c", mount, tmp_path / "server-1"])
        for options in {"count": 2}, {"copies": 2}:
            with pytest.raises(skv.Error, match=f"{small.address} needs .* of disk"):
                kv.resize(**options)
        assert "building" not in cluster[0].log() + small.log()
        assert (cluster.status()["count"], len(kv["emb"])) == (1, 8000)
    with Servers(tmp_path / "plain", 1) as plain:
        refusal = cli("resize", f"grpc://{plain.addresses}", "--count", 2, status=1).stderr
        assert "without --etcd" in refusal


def test_a_cancelled_resize_leaves_the_cluster_as_it_was(tmp_path, five):
    with Workers(adding_up(five, 0, 1)) as workers, five.connect() as kv:
        spare = five.having("spare")
        command = [COMMAND, "resize", f"grpc://{five.addresses}", "--count", 5]
        kv.create_sparse("wide", 4096).push(range(3000), np.ones((3000, 4096)))
        with started(command, stderr=subprocess.PIPE) as resize:
            poll(lambda: "building" in spare.log())
            spare.freeze()
            resize.send_signal(signal.SIGINT)
            assert "cluster is as it was" in resize.communicate()[1]
        spare.thaw()
        poll(lambda: not list(tmp_path.glob("server-*/store-*")))
        workers.await_progress()
        assert five.until_healthy()["count"] == 2


@pytest.mark.parametrize("copies", [1, 2])
def test_a_rolling_restart_fails_no_call(tmp_path, etcd, copies):
    def shrink_and_save(stop):
        with cluster.connect() as kv:
            emb = create_filled(kv)
            while not stop.wait(0.02):
                emb.shrink()
                kv.save_all(tmp_path / "save")
                yield

    def exchange_mail(stop):
        with (
            cluster.connect() as first,
            cluster.connect() as second,
            skv.Communicator(first, "async", rank=0, world_size=2) as sender,
            skv.Communicator(second, "async", rank=1, world_size=2) as receiver,
        ):
            # Some mail is always unread.
            sender.send(1, b"\xff", tag=0)
            for tag in itertools.takewhile(lambda _: not stop.wait(0.005), itertools.count()):
                sender.send(1, b"\xff", tag=tag + 1)
                assert receiver.receive() == (0, tag, b"\xff")
                yield

    # With one copy there is a spare, and with two there is none.
    with Cluster(tmp_path, etcd, count=2, copies=copies, flags=SPILLING) as cluster:
        cluster.fill(2 + copies)
        summers = [adding_up(cluster, column, 2) for column in range(2)]
        with Workers(*summers, shrink_and_save, exchange_mail) as workers:
            for server in cluster:
                cli("drain", f"grpc://{cluster.addresses}", server.address)
                [entry] = [s for s in cluster.status()["servers"] if s["address"] == server.address]
                assert entry["role"] == "spare"
                server.stop()
                workers.await_progress()
                server.start()


@pytest.mark.parametrize("copies", [1, 2])
def test_resizes_with_a_process_killed_lose_and_double_nothing(tmp_path, etcd, copies):
    chance, outcomes = random.Random(copies), []
    with Cluster(tmp_path, etcd, count=2, copies=copies, flags=SPILLING) as cluster:
        cluster.fill(3 * copies)
        command = [COMMAND, "resize", f"grpc://{cluster.addresses}", "--count"]
        with Workers(adding_up(cluster, 0, 2), adding_up(cluster, 1, 2)) as workers:
            began = time.monotonic()
            run([*command, 3])
            usual, count = time.monotonic() - began, 3
            for _ in range(50 if AT_LENGTH else 3):
                old, count = count, chance.choice([each for each in (1, 2, 3) if each != count])
                victim = chance.choice([*cluster, *etcd, None])
                with started(
                    [*command, count, "--timeout", 5], stderr=subprocess.DEVNULL
                ) as resize:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        resize.wait(chance.uniform(0, usual))
                    (victim or resize).kill()
                    if victim:
                        victim.start()
                    resize.wait(200)
                workers.await_progress()
                outcomes.append({old: "old", count: "new"}[cluster.until_healthy()["count"]])
                run([*command, count])
                assert cluster.until_healthy()["count"] == count
        assert not any("rebuilt" in server.log() for server in cluster)
    print({layout: outcomes.count(layout) for layout in ("old", "new")}, workers.steps)
