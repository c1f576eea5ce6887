"""Serving exports, and the stores that follow them."""

import threading
import time

import numpy as np
import pytest

import sparsekv as skv
from support import PLAIN_SGD, Server, contents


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
            mixed.append((rows["a"] != rows["b"]).any())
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
