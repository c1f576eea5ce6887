"""Serving exports, and the stores that follow them."""

import contextlib
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import sparsekv as skv
from copies_support import poll
from support import PLAIN_SGD, Server, cli, contents


def test_an_export_has_the_weights_alone(store, tmp_path):
    emb = store.create_sparse("emb", 16, optimizer=skv.Adam(), admission=skv.MinCount(2))
    keys = np.arange(3000) % 2000
    emb.push(keys, np.ones((3000, 16)))
    store.save_all(tmp_path / "full")
    result = store.save_all(tmp_path / "export", weights_only=True)
    assert result.rows_written == 1000 and result.bytes_written < 1000 * (16 * 4 + 16)
    with skv.open(tmp_path / "export") as served:
        assert contents(served["emb"]) == contents(emb)
        assert (served["emb"].pull(keys) == emb.pull(keys)).all()
        with pytest.raises(skv.Error, match="read-only"):
            served["emb"].erase([1])


def test_following_servers_show_each_save_and_answer_throughout(client, tmp_path):
    keys = np.arange(200_000)
    names = ["a", "b"]
    for name in names:
        client.create_sparse(name, 16, **PLAIN_SGD).assign(keys, np.zeros((keys.size, 16)))
    client.save_all("export", weights_only=True)
    followers = [
        Server("--follow", tmp_path / "export", "--index", index, "--count", 3, "--memory", "64MiB")
        for index in range(3)
    ]
    seen, changed, done = {0: 0.0}, threading.Condition(), threading.Event()
    gaps, mixed = [], []

    def watch(served):
        while not done.is_set():
            began = time.monotonic()
            rows = served.pull(dict.fromkeys(names, keys[:20_000:100]))
            gaps.append(time.monotonic() - began)
            mixed.append(np.ptp([rows["a"], rows["b"]]) != 0)
            with changed:
                seen.setdefault(int(rows["a"].min()), time.monotonic())
                changed.notify_all()

    try:
        with skv.connect([each.address for each in followers]) as served:
            watcher = threading.Thread(target=watch, args=[served])
            watcher.start()
            delays = []
            try:
                for version in range(1, 11):
                    client.push(dict.fromkeys(names, (keys[:20_000], -np.ones((20_000, 16)))))
                    result = client.save_all("export", incremental=True, weights_only=True)
                    saved = time.monotonic()
                    assert version > 5 or (result.rows_written, result.fallbacks) == (40_000, [])
                    with changed:
                        assert changed.wait_for(lambda v=version: v in seen, 60)
                    delays.append(seen[version] - saved)
            finally:
                done.set()
                watcher.join()
            with pytest.raises(skv.Error, match="read-only"):
                served["a"].push([1], np.ones((1, 16)))
    finally:
        for each in followers:
            each.kill()
    print(f"slowest save {max(delays):.3f} s; {len(gaps)} pulls, the slowest {max(gaps):.3f} s")
    assert not any(mixed)


@contextlib.contextmanager
def following(*saves):
    """A client of one follower for each of the saves."""
    with contextlib.ExitStack() as stack:
        followers = []
        for index, save in enumerate(saves):
            followers.append(Server("--follow", save, "--index", index, "--count", len(saves)))
            stack.callback(followers[-1].kill)
        yield stack.enter_context(skv.connect([each.address for each in followers], timeout=2))


@pytest.mark.parametrize("incremental", [False, True])
def test_pulls_stay_on_the_old_save_until_the_slowest_follower_has_the_new(
    kv, tmp_path, incremental
):
    keys, fast, slow = np.arange(100), tmp_path / "fast", tmp_path / "slow"
    emb = kv.create_sparse("emb", 1, **PLAIN_SGD)

    def save(version):
        emb.assign(keys, np.full((100, 1), version))
        kv.save_all(fast, incremental=incremental, attachment=b"%d" % version)

    def copy_to_slow():
        shutil.copytree(fast, slow, dirs_exist_ok=True, ignore=lambda *_: ["manifest.json"])
        Path(shutil.copy(fast / "manifest.json", slow / "new")).replace(slow / "manifest.json")

    def shows(version):
        before, attachment = served.save_id, served.attachment
        # Each single key is on one follower only.
        found = {*served["emb"].pull(keys).ravel(), *(served["emb"].pull(k)[0] for k in range(9))}
        assert found == {int(attachment)} or served.save_id != before
        return found == {version} == {int(attachment)}

    save(1)
    copy_to_slow()
    with following(fast, slow) as served, ThreadPoolExecutor() as pool:
        first_id, saving = served.save_id, pool.submit(save, 2)
        outlasting_the_offer = time.monotonic() + 2
        while not saving.done() or time.monotonic() < outlasting_the_offer:
            assert shows(1)
        copy_to_slow()
        poll(lambda: shows(2))
        assert served.save_id not in (None, first_id)

        # Two saves ahead, the fast one no longer has a save in common with the slow one.
        with pytest.raises(skv.Error, match="followers show different saves"):
            poll(lambda: save(4) or not shows(2), 20)
        copy_to_slow()
        assert shows(4)


def test_only_a_store_of_a_save_has_an_attachment(store, tmp_path):
    with skv.open(tmp_path / "save", follow=True) as follower:
        assert (follower.save_id, follower.attachment, store.save_id, store.attachment) == (
            None,
        ) * 4
        store.create_sparse("emb", 1).push([1], [[1]])
        for attachment in b"dense half", b"", None:
            before = follower.save_id
            store.save_all(tmp_path / "save", attachment=attachment)
            poll(lambda before=before: follower.save_id != before)
            with skv.open(tmp_path / "save") as fixed:
                assert follower.attachment == fixed.attachment == attachment
                assert follower.save_id == fixed.save_id


@pytest.mark.parametrize("dim", [1, 7, 64, 67])
def test_int8_rows_are_within_half_a_step_and_read_as_the_format_says(store, tmp_path, dim):
    generator = np.random.default_rng(dim)
    rows = generator.normal(size=(2000, dim)) * 10.0 ** generator.integers(-20, 20, (2000, 1))
    rows[0], rows[1], rows[2] = 0, -np.finfo(np.float32).max, 1e-45
    rows, keys = rows.astype(np.float32), np.arange(2000)
    store.create_sparse("emb", dim, optimizer=skv.Adam()).assign(keys, rows)
    store.create_dense("w", [0.123, 1000])
    store.save_all(tmp_path / "export", weights_only=True, dtype="int8")
    with skv.open(tmp_path / "export") as served:
        pulled = served["emb"].pull(keys)
        assert contents(served["emb"]) == dict(enumerate(pulled.tolist()))
        assert (served["w"].pull() == store["w"].pull()).all()
        assert served["emb"].pull(-1) == pytest.approx(store["emb"].pull(-1), abs=1e-3)
    half_step = np.abs(rows.astype(float)).max(1, keepdims=True) / 254
    assert (np.abs(pulled.astype(float) - rows) <= half_step * 1.001 + 1e-44).all()
    parts = map(safetensors.numpy.load_file, (tmp_path / "export").glob("part-*"))
    quantized = [part for part in parts if "scale" in part]
    assert sum(len(part["keys"]) for part in quantized) == 2000
    for part in quantized:
        assert (part["weights"] * part["scale"] == pulled[part["keys"]]).all()


def test_int8_exports_are_small_and_incremental_and_cannot_be_trained(kv, tmp_path):
    keys, generator = np.arange(100_000), np.random.default_rng(0)
    emb = kv.create_sparse("emb", 64, **PLAIN_SGD)
    emb.push(keys, generator.normal(size=(len(keys), 64)))
    export = {"weights_only": True, "incremental": True}
    whole = kv.save_all(tmp_path / "export", **export).bytes_written
    result = kv.save_all(tmp_path / "export", **export, dtype="int8")
    assert "dtype" in result.fallbacks[0] and result.bytes_written < 0.3 * whole
    with skv.open(tmp_path / "export", follow=True) as served:
        before = served.save_id
        emb.assign([5], np.full((1, 64), 254))
        assert kv.save_all(tmp_path / "export", **export, dtype="int8").rows_written == 1
        poll(lambda: served.save_id != before)
        assert (served["emb"].pull(5) == 254).all()
        assert served.stats().variables["emb"].memory_bytes < 0.5 * whole
        expected = served["emb"].pull(keys)

    kv.load("emb", tmp_path / "export", weights_only=True)
    assert (emb.spec.dtype, (emb.pull(keys) == expected).all()) == ("float32", True)
    kv.load("served", tmp_path / "export", source="emb")
    for refused in (
        lambda: kv["served"].push([1], np.ones((1, 64))),
        lambda: kv["served"].add([1], np.ones((1, 64))),
        lambda: kv["served"].configure(optimizer=skv.Adam()),
        lambda: kv.create_sparse("new", 4, dtype="int8"),
    ):
        with pytest.raises(ValueError, match="cannot be trained"):
            refused()
    with pytest.raises(ValueError, match="weights_only"):
        kv.save_all(tmp_path / "other", dtype="int8")
    cli("save", tmp_path / "export", tmp_path / "half", "--weights-only", "--dtype", "float16")
    cli("dump", tmp_path / "export", "emb", tmp_path / "emb.npy")
    assert "float16" in cli("inspect", tmp_path / "half").stdout


def test_int8_keeps_the_auc_of_a_model_of_movielens(kv, tmp_path, movielens):
    ratings = np.loadtxt(movielens, delimiter=",", skiprows=1)
    np.random.default_rng(0).shuffle(ratings)
    ids, liked = ratings[:, :2].astype(np.int64) * 2 + [0, 1], ratings[:, 2] >= 4
    emb = kv.create_sparse("emb", 64, initializer=skv.Normal(std=0.01), optimizer=skv.Adagrad(0.05))

    # Of each row, the first weight is a bias, and the others are factors.
    def logits(rows):
        return rows[:, :, 0].sum(1) + (rows[:, 0, 1:] * rows[:, 1, 1:]).sum(1)

    def auc(table):
        ranks = logits(table.pull(ids[90_000:])).argsort().argsort()[liked[90_000:]]
        return (ranks.mean() - (len(ranks) - 1) / 2) / (~liked[90_000:]).sum()

    for batch in np.tile(np.arange(90_000), 3).reshape(-1, 500):
        rows = emb.pull(ids[batch])
        errors = 1 / (1 + np.exp(-logits(rows))) - liked[batch]
        slopes = rows[:, ::-1].copy()
        slopes[:, :, 0] = 1
        emb.push(ids[batch], errors[:, None, None] * slopes + 0.05 * rows)
    kv.save_all(tmp_path / "export", weights_only=True, dtype="int8")
    with skv.open(tmp_path / "export") as served:
        exact, quantized = auc(emb), auc(served["emb"])
    print(f"AUC {exact:.5f} in float32, and {quantized:.5f} in int8")
    assert exact > 0.7 and abs(exact - quantized) < 0.001
