"""Clusters under etcd: joining, failover, catching up, and shares that are lost."""

import json
import re
import shutil
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import sparsekv as skv
from cluster_support import AT_LENGTH, KEYS, ONES, create_filled, values
from copies_support import Cluster, Etcd, poll, reseal
from support import PLAIN_SGD, ROOT, Servers, cli, contents, isolated, python_command, run, saved


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as members:
        yield members


@pytest.fixture
def pair(tmp_path, etcd):
    """One share with two copies."""
    with Cluster(tmp_path, etcd) as cluster:
        yield cluster.fill(2)


def roles(status):
    return sorted((str(each["index"]), each["role"]) for each in status["servers"])


def test_servers_take_their_places_and_one_address_is_enough(tmp_path, etcd):
    with Cluster(tmp_path, etcd, count=2) as cluster:
        for zone in "aaaab":
            cluster.add("--zone", zone)
        poll(lambda: "has enough copies without it" in "".join(each.log() for each in cluster))
        status = cluster.until_healthy()
        assert (status["cluster"], status["count"], status["copies"]) == ("test", 2, 2)
        assert roles(status) == [
            *[(share, role) for share in "01" for role in ("backup", "primary")],
            ("None", "spare"),
        ]
        assert [each["role"] for each in status["servers"] if each["zone"] == "b"] == ["backup"]
        with skv.connect(cluster.having("spare").address) as kv:
            assert values(create_filled(kv)) == {1}
            assert kv.stats().budget_bytes == 2 * 64 << 20
        assert "healthy: 5 of 5" in cli("status", f"grpc://{cluster[0].address}").stdout


@pytest.mark.parametrize("fault", ["kill", "freeze", "stop"])
def test_a_backup_takes_over_and_the_old_primary_returns_as_one(pair, fault):
    old = pair.having("primary")
    with skv.connect(old.address) as kv:
        emb = create_filled(kv)
        getattr(old, fault)()
        emb.push(KEYS, -ONES)
        old.thaw() if fault == "freeze" else old.start()
        pair.until_healthy()
        assert pair.having("backup") is old
        pair.having("primary").wipe()
        emb.push(KEYS, -ONES)
        assert values(emb) == {3}
    # The first copy was seeded by nobody, so it must have caught up from the log.
    assert "sent" not in pair[1].log()


def test_a_primary_that_was_ahead_undoes_what_its_backup_never_got(pair, etcd):
    with pair.connect() as kv, ThreadPoolExecutor() as pool:
        emb = create_filled(kv)
        primary, backup = pair.having("primary"), pair.having("backup")

        def log_bytes():
            return sum(file.stat().st_size for file in primary.directory.glob("log/*.log"))

        before = log_bytes()
        etcd[0].freeze()
        backup.freeze()
        # A much larger push takes seconds to apply under a sanitizer, which gets a backup dropped.
        pushed = pool.submit(emb.push, np.arange(5_000), -np.ones(5_000))
        # The lease may have lapsed first, and then the write is never logged.
        poll(lambda: log_bytes() > before + 50_000 or "cannot reach" in primary.log())
        was_logged = log_bytes() > before + 50_000
        primary.kill()
        backup.kill()
        etcd[0].kill()
        etcd[0].start()
        backup.start()
        pushed.result()
        primary.start()
        pair.until_healthy()
        backup.wipe()
        assert values(emb) == {2}
        assert ("undoing" in primary.log()) >= was_logged


def test_spilled_rows_loads_and_configures_reach_a_new_backup_and_an_old_one(tmp_path, etcd):
    flags = ["--test-resident-rows", 500, "--test-log-bytes", 200_000]
    keys = np.arange(5000)
    with Cluster(tmp_path, etcd, count=2, flags=flags) as cluster, skv.LargeScaleKV() as plain:
        kv = cluster.fill(4).connect()

        def work(store, name):
            emb = store.create_sparse(name, 8, optimizer=skv.Adam(), seed=1)
            emb.push(keys, np.ones((5000, 8)))
            store.save_all(tmp_path / f"save-{store is kv}")
            emb.push(keys, np.ones((5000, 8)))
            store.load_all(tmp_path / f"save-{store is kv}")
            emb.configure(optimizer=skv.Adagrad())
            emb.push(keys[::2], np.ones((2500, 8)))

        for name in "abc":
            work(kv, name)
            work(plain, name)
            cluster.until_healthy()
            lost = [cluster.having("primary", share) for share in (0, 1)]
            for server in lost:
                server.wipe()
            for each in plain.variables():
                assert (kv[each].pull(keys) == plain[each].pull(keys)).all()
            for server in lost:
                server.start()
        cluster.until_healthy()
        poll(lambda: not list(tmp_path.glob("server-*/load-*")))
        assert not any("rebuilt" in server.log() for server in cluster)
        kv.close()


def test_sync_trainers_lose_share_0_and_end_with_the_same_bits(tmp_path, etcd):
    def train(store, rank, trouble):
        random = np.random.default_rng(rank)
        with skv.Communicator(store, "sync", rank=rank, world_size=2) as comm:
            emb = comm.create_sparse("emb", 4, optimizer=skv.Adam(), seed=1)
            for step in range(60):
                keys = random.integers(0, 100, 30)
                emb.push(keys, emb.pull(keys) + random.normal())
                trouble(rank, step)
                comm.step()
                comm.barrier()
            return emb.pull(range(100)).tolist()

    def run_both(connect, trouble):
        with ThreadPoolExecutor() as pool, connect() as first, connect() as second:
            return list(pool.map(train, [first, second], range(2), [trouble] * 2))

    with Servers(tmp_path / "plain", 1) as plain:
        expected = run_both(lambda: skv.connect(plain.addresses), lambda rank, step: None)
    with Cluster(tmp_path, etcd, count=2) as cluster:

        def trouble(rank, step):
            if (rank, step) in [(0, 20), (1, 40)]:
                cluster.until_healthy()
                cluster.having("primary").wipe()

        assert run_both(cluster.fill(5).connect, trouble) == expected


def test_the_receiver_of_lost_mail_gets_an_error(pair):
    with (
        pair.connect() as kv,
        skv.HeterClient(kv, rank=0) as first,
        skv.HeterClient(kv, rank=1) as second,
    ):
        first.send_forward({"x": [1]})
        pair.having("primary").kill()
        with pytest.raises(skv.DataLossError, match="lost messages from rank 0"):
            second.receive_forward()
        first.stop()
        second.stop()


def test_a_copy_that_is_out_of_sync_never_takes_over(pair):
    primary, backup = pair.having("primary"), pair.having("backup")
    with pair.connect(timeout=3) as kv:
        emb = create_filled(kv)
        backup.kill()
        emb.push(KEYS, -ONES)
        primary.kill()
        backup.start()
        with pytest.raises(skv.Error, match=f"only copies in sync are at {primary.address}"):
            emb.pull(KEYS)
        assert "no primary" in pair.status()["error"]
        primary.start()
        pair.until_healthy()
        assert values(emb) == {2}


@pytest.mark.parametrize("remedy", ["load_all", "accept_loss"])
def test_a_lost_share_fails_until_the_user_decides(tmp_path, etcd, remedy):
    with Cluster(tmp_path, etcd, count=2) as cluster, cluster.fill(4).connect() as kv:
        emb = create_filled(kv)
        kv.save_all(tmp_path / "save")
        lost = [cluster.having(role, 1) for role in ("primary", "backup")]
        for server in lost:
            server.wipe()
        for server in lost:
            server.start()
        with cluster.connect() as new:
            for client in kv, new:
                with pytest.raises(skv.DataLossError, match="share 1"):
                    client["emb"].pull(KEYS)
            with pytest.raises(skv.Error, match="nothing"):
                new.load_all(tmp_path / "nothing")
            with pytest.raises(skv.DataLossError):
                emb.pull(KEYS)
            new.load_all(tmp_path / "save") if remedy == "load_all" else new.accept_loss()
        cluster.until_healthy()
        cluster.having("primary", 1).wipe()
        assert values(emb) == ({1} if remedy == "load_all" else {0, 1})


def test_after_a_power_cut_of_all_copies_the_longest_log_wins(pair, etcd):
    primary, backup = pair.having("primary"), pair.having("backup")
    with pair.connect() as kv:
        emb = create_filled(kv)
        for _ in range(50):
            emb.push(KEYS, -ONES)
        etcd[0].kill()
        primary.reboot(keep=0.5)
        backup.reboot(keep=1)
        etcd[0].start()
        primary.start()
        with pytest.raises(skv.Error, match="no primary"), pair.connect(timeout=3) as impatient:
            impatient.variables()
        backup.start()
        assert values(emb) == {51}
        pair.until_healthy()
        assert pair.having("backup") is primary


def test_training_goes_on_without_etcd_and_with_one_member_down(tmp_path):
    with (
        Etcd(tmp_path, 3) as etcd,
        Cluster(tmp_path, etcd) as cluster,
        cluster.fill(2).connect() as kv,
    ):
        emb = create_filled(kv)
        for member in etcd:
            member.freeze()
        poll(lambda: all("until etcd is back" in server.log() for server in cluster))
        emb.push(KEYS, -ONES)
        etcd[0].kill()
        for member in etcd[1:]:
            member.thaw()
        cluster.having("primary").kill()
        assert values(emb) == {2}


def metrics_of(server):
    address = server.process.stdout.readline().split()[-1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return lambda: opener.open(f"http://{address}/metrics").read().decode()


def test_a_primary_that_is_cut_off_from_all_others_stops_answering(tmp_path, etcd):
    with Cluster(tmp_path, etcd, copies=1) as cluster:
        primary, spare = cluster.fill(2)
        with skv.connect(primary.address, timeout=1) as kv:
            emb = create_filled(kv)
            # This has the primary read the map, and so know of the spare.
            kv.resize(copies=1)

            def is_refused():
                try:
                    emb.pull(KEYS)
                except skv.Error as error:
                    assert "lost touch" in str(error) or "no answer" in str(error)
                    return True
                return False

            etcd[0].freeze()
            outlasting_isolation = time.monotonic() + 7
            poll(lambda: is_refused() or time.monotonic() > outlasting_isolation)
            assert not is_refused()
            spare.freeze()
            poll(is_refused)
            spare.thaw()
            poll(lambda: not is_refused())


def test_a_silent_primary_acknowledges_nothing_once_its_share_was_given_up(tmp_path, etcd):
    with Cluster(tmp_path, etcd, copies=1) as cluster:
        primary, spare = cluster.fill(2)
        with cluster.connect() as old, skv.connect(spare.address, timeout=20) as new:
            emb = create_filled(old)
            old.save_all(tmp_path / "save")
            primary.freeze()
            new.load_all(tmp_path / "save")
            primary.thaw()
            emb.push(KEYS, -ONES)
            assert values(new["emb"]) == {2}


def test_a_client_of_a_primary_without_etcd_is_told_that_its_share_was_given_up(tmp_path, etcd):
    with Cluster(tmp_path, etcd, copies=1) as cluster, cluster.fill(1).connect() as cut_off:
        emb, [primary] = create_filled(cut_off), cluster
        cut_off.save_all(tmp_path / "save")
        etcd[0].freeze()
        outlasting_isolation = time.monotonic() + 6
        poll(lambda: time.monotonic() > outlasting_isolation)
        emb.push(KEYS, -ONES)
        primary.freeze()
        etcd[0].thaw()
        with skv.connect(cluster.add().address, timeout=20) as other:
            other.load_all(tmp_path / "save")
        primary.thaw()
        for _ in range(2):
            with pytest.raises(skv.DataLossError, match="cut off from etcd"):
                emb.push(KEYS, -ONES)
        cut_off.accept_loss()
        emb.push(KEYS, -ONES)
        assert values(emb) == {2}


def test_three_copies_outlive_two_losses_at_once(tmp_path, etcd):
    with Cluster(tmp_path, etcd, copies=3) as cluster, cluster.fill(3).connect() as kv:
        emb = create_filled(kv)
        for survivor in cluster:
            lost = [server for server in cluster if server is not survivor]
            for server in lost:
                server.wipe()
            emb.push(KEYS, -ONES)
            for server in lost:
                server.start()
            cluster.until_healthy()
        assert values(emb) == {4}


@pytest.mark.parametrize("share", [0, 1])
def test_a_save_or_load_that_loses_a_primary_is_whole_or_absent(tmp_path, etcd, share):
    keys, save = np.arange(20_000), tmp_path / "save"

    def while_losing_the_primary(call, has_begun):
        cluster.until_healthy()
        primary = cluster.having("primary", share)
        with ThreadPoolExecutor() as pool:
            running = pool.submit(call, save)
            while not (running.done() or has_begun(primary)):
                pass
            primary.wipe()
            failed = running.exception() is not None
        primary.start()
        return failed

    def distinct(store):
        return set(store["emb"].pull(keys).ravel()[::256].tolist())

    with Cluster(tmp_path, etcd, count=2) as cluster, cluster.fill(4).connect() as kv:
        emb = kv.create_sparse("emb", 256, **PLAIN_SGD)
        emb.assign(keys, np.full((len(keys), 256), 1))
        kv.save_all(save)
        before = set(save.iterdir())
        emb.assign(keys, np.full((len(keys), 256), 2))
        failed = while_losing_the_primary(
            kv.save_all, lambda _: set(save.glob("*.safetensors")) - before
        )
        with skv.open(save, memory="64MiB") as opened:
            [in_save] = distinct(opened)
        assert failed or in_save == 2
        emb.assign(keys, np.full((len(keys), 256), 3))
        failed = while_losing_the_primary(
            kv.load_all, lambda primary: list(primary.directory.glob("load-*"))
        )
        assert distinct(kv) in ([{in_save}, {3}] if failed else [{in_save}])


def test_a_slow_backup_is_dropped_and_shown(tmp_path, etcd):
    with Cluster(tmp_path, etcd, flags=["--metrics", "127.0.0.1:0"]) as cluster:
        primary, backup = cluster.fill(2)
        metrics = metrics_of(primary)
        with cluster.connect() as kv, ThreadPoolExecutor() as pool:
            emb = create_filled(kv)
            pushes = 1
            # It answers often enough never to count as silent.
            while "dropped the backup" not in primary.log():
                backup.freeze()
                push = pool.submit(emb.push, KEYS, -ONES)
                with pytest.raises(TimeoutError) if pushes == 1 else suppress(TimeoutError):
                    push.result(timeout=1)
                backup.thaw()
                push.result()
                pushes += 1
            assert "too slow" in primary.log()
            poll(lambda: "too slow" in json.dumps(cluster.status()))
            assert re.search(r"^sparsekv_backups_dropped_total 1$", metrics(), re.M)
            cluster.until_healthy()
            assert re.search(r"^sparsekv_copies_in_sync 2$", metrics(), re.M)
            primary.kill()
            assert values(emb) == {pushes}


def test_a_backup_whose_rows_differ_is_rebuilt(pair):
    primary, backup = pair.having("primary"), pair.having("backup")
    with pair.connect() as kv:
        emb = create_filled(kv)
        backup.stop()
        point = json.loads((backup.directory / "recovery.json").read_text())
        point["variables"][0]["steps"] += 1
        reseal(backup.directory / "recovery.json", variables=point["variables"])
        backup.start()
        poll(lambda: "must be rebuilt" in backup.log() and primary.log().count("sent ") == 2)
        pair.until_healthy()
        primary.kill()
        assert (values(emb), kv.stats().variables["emb"].steps) == ({1}, 1)


def test_servers_use_the_token_and_tls_with_each_other_and_tls_with_etcd(tmp_path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = "-subj /CN=ours -addext subjectAltName=IP:127.0.0.2,IP:127.0.0.3"
    run(f"{request} {names} -keyout ours.key -out ours.pem".split(), cwd=tmp_path)
    pem, key, token = tmp_path / "ours.pem", tmp_path / "ours.key", tmp_path / "token"
    token.write_text("ours")
    (tmp_path / "other").write_text("theirs")
    tls = ["--tls-ca", pem, "--tls-cert", pem, "--tls-key", key]
    flags = [*tls, "--etcd-ca", pem, "--etcd-cert", pem, "--etcd-key", key]
    with (
        Etcd(tmp_path, tls=(pem, pem, key)) as etcd,
        Cluster(tmp_path, etcd, flags=flags, client_flags=[*tls, "--token-file", token]) as cluster,
    ):
        primary = cluster.add("--token-file", token)
        with cluster.connect(token="ours", tls_ca=pem, tls_cert=pem, tls_key=key) as kv:
            emb = create_filled(kv)
            stranger = cluster.add("--token-file", tmp_path / "other")
            poll(lambda: "the token is wrong" in stranger.log() and "dropped" in primary.log())
            assert not (stranger.directory / "recovery.json").exists()
            stranger.kill()
            cluster.add("--token-file", token)
            cluster.until_healthy()
            primary.kill()
            assert values(emb) == {1}


def test_a_clusters_directories_are_adopted_and_given_copies(tmp_path, etcd):
    with Servers(tmp_path, 2) as old, skv.connect(old.addresses) as kv:
        create_filled(kv)
    expected = {"emb": saved(tmp_path)}
    with Cluster(tmp_path, etcd, count=2) as cluster, cluster.fill(4).connect() as kv:
        for share in 0, 1:
            cluster.having("primary", share).wipe()
        assert {name: contents(kv[name]) for name in expected} == expected


def test_directories_that_do_not_fit_are_refused_and_left_alone(tmp_path, pair):
    def refusal(directory, *flags):
        command = ["serve", "--listen", "127.0.0.2:0", "--dir", directory, *flags]
        return cli(*command, status=1).stderr

    with skv.LargeScaleKV(tmp_path / "old") as old:
        create_filled(old)
    assert "choose a new --cluster name" in refusal(tmp_path / "old", *pair.flags)
    with skv.LargeScaleKV(tmp_path / "old") as old:
        assert values(old["emb"]) == {1}
    assert "needs --dir and a" in refusal(tmp_path / "new", *pair.flags, "--durability", "none")
    assert "in use" in refusal(pair[0].directory, *pair.flags)
    shutil.copytree(pair[1].directory, tmp_path / "clone")
    assert "copy of the directory" in refusal(tmp_path / "clone", *pair.flags)
    pair[1].stop()
    assert "belongs to a cluster under etcd" in refusal(pair[1].directory)
    other = [flag if flag != "test" else "other" for flag in pair.flags]
    assert "etcd does not have" in refusal(pair[1].directory, *other)


def test_launch_runs_copies_and_its_directory_opens_as_one_store(tmp_path):
    code = """
        import contextlib, os, pathlib, signal, sys, sparsekv as skv
        with skv.connect() as kv:
            emb = kv.create_sparse("emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0))
            emb.push(range(64), [-1] * 64)
            for process in pathlib.Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    if f"--dir={sys.argv[1]}" in (process / "cmdline").read_text().split("\\0"):
                        os.kill(int(process.name), signal.SIGKILL)
            emb.push(range(64), [-1] * 64)
    """
    for copies, victim in (1, "nobody"), (2, "job/server-0"), (2, "job/server-3"):
        launch = ["launch", "--servers=2", f"--copies={copies}", "--memory=64MiB"]
        result = cli(
            *launch, "--dir", tmp_path / "job", "--", *python_command(code, tmp_path / victim)
        )
        assert ("is started again" in result.stderr) == (copies == 2)
    assert saved(tmp_path / "job") == {key: [6] for key in range(64)}


def test_faults_of_every_kind_lose_and_double_nothing(tmp_path):
    faults = 500 if AT_LENGTH else 9
    job = isolated([sys.executable, ROOT / "tests/python/copies_chaos.py", tmp_path, faults])
    output = run(job, timeout=300 + 30 * faults).stdout
    print(output)
    assert output.endswith("nothing was lost or doubled\n")
