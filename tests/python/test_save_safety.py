"""A good save is never replaced by a worse one, and a bad one is never taken for good."""

import json
import shutil

import numpy as np
import pytest

import sparsekv as skv
from support import PLAIN_SGD, Server, cli, run_python, saved, tree


def edit_manifest(save, edit):
    """Applies `edit` to a save's manifest, and updates the manifest's checksum."""
    manifest = json.loads((save / "manifest.json").read_text())
    del manifest["checksum"]
    edit(manifest)
    rest = json.dumps(manifest)[1:]
    checksum = int(skv.hash_keys([rest]).view(np.uint64)[0])
    (save / "manifest.json").write_text(f'{{"checksum": "{checksum:016x}",\n{rest}')


def test_a_flipped_bit_on_disk_fails_the_save_and_leaves_the_good_one(tmp_path):
    def open_store(name):
        return skv.LargeScaleKV(tmp_path / name, memory="32MiB", durability="none")

    with open_store("trained") as kv:
        emb = kv.create_sparse("emb", 256, **PLAIN_SGD)
        for keys in np.arange(100_000).reshape(-1, 2000):
            emb.push(keys, np.ones((2000, 256), np.float32))
        kv.save_all(tmp_path / "save")
    # If all rows are on disk, a save has them sorted, and then loads into one level of RocksDB.
    with open_store("sorted") as kv:
        kv.load_all(tmp_path / "save")
        kv.save_all(tmp_path / "save")
    with open_store("data") as kv:
        kv.load_all(tmp_path / "save")
        good = (tmp_path / "save/manifest.json").read_bytes()
        with max((tmp_path / "data/live").glob("*.sst")).open("r+b") as file:
            first = file.read(1)[0]
            file.seek(0)
            file.write(bytes([first ^ 1]))
        with pytest.raises(skv.DataLossError, match=r"\.sst"):
            kv.save_all(tmp_path / "save")
        assert (tmp_path / "save/manifest.json").read_bytes() == good
    cli("verify", tmp_path / "save")


@pytest.mark.parametrize("layers", [1, 2])
def test_a_save_that_lacks_rows_is_refused_by_all_its_readers(layers, client, tmp_path):
    save = tmp_path / "save"
    emb = client.create_sparse("emb", 2)
    for first in range(layers):
        emb.push(np.arange(100) + 50 * first, np.ones((100, 2)))
        emb.erase([first])
        client.save_all("save", incremental=True)
    cli("verify", save)
    edit_manifest(save, lambda manifest: manifest["variables"]["emb"]["layers"][0]["parts"].pop())

    assert "of its" in cli("verify", save, status=1).stderr
    assert "rows" in cli("dump", save, "emb", tmp_path / "emb.csv", status=1).stderr
    assert not (tmp_path / "emb.csv").exists()
    for read in (skv.open, lambda path: skv.open(path, follow=True), client.load_all):
        with pytest.raises(skv.DataLossError, match=rf"emb.*{len(emb)}"):
            read(save)


def test_a_restarted_server_does_not_replace_its_checkpoint_with_nothing(tmp_path):
    server = Server("--save-root", tmp_path)
    try:
        periodic_save = ["save", f"grpc://{server.address}", "ckpt"]
        with skv.connect(server.address) as kv:
            kv.create_sparse("emb", 2).push(np.arange(10_000), np.ones((10_000, 2)))
        cli(*periodic_save)
        good = tree(tmp_path / "ckpt")
        server.kill()
        server.start()
        assert "no rows to save" in cli(*periodic_save, status=1).stderr
        assert "no rows to save" in cli(*periodic_save, "--incremental", status=1).stderr

        # The save is still refused once a trainer has created the variables again, with no rows.
        with skv.connect(server.address) as kv:
            kv.create_sparse("emb", 2)
            kv.create_dense("w", [1, 2])
            for save in (
                lambda: kv.save_all("ckpt", incremental=True),
                lambda: kv.save("emb", "ckpt"),
            ):
                with pytest.raises(skv.Error, match=r"10,000.*ckpt"):
                    save()
            assert tree(tmp_path / "ckpt") == good

            # An increment of the dense variable does not excuse the empty table.
            kv.save("w", "ckpt")
            with pytest.raises(skv.Error, match=r"10,000.*ckpt"):
                kv.save_all("ckpt", incremental=True)
    finally:
        server.kill()


def test_an_increment_may_erase_the_last_rows(kv, tmp_path):
    emb = kv.create_sparse("emb", 1)
    emb.push([1], [[1]])
    kv.save_all(tmp_path)
    emb.erase([1])
    kv.save_all(tmp_path, incremental=True)
    assert saved(tmp_path) == {}


@pytest.mark.parametrize("url", ["gs://bucket/x", "hdfs://host:9000/x.csv", "file:///x"])
def test_the_command_refuses_urls(url, servers, client, tmp_path):
    client.create_sparse("emb", 1).push([1], [[1]])
    live = f"grpc://{servers.addresses}"
    (tmp_path / "rows.csv").write_text("1,2\n")
    before = set(tmp_path.iterdir())
    for arguments in [
        ("save", live, url),
        ("dump", live, "emb", url),
        ("dump", live, "emb", url, "--format", "paddle"),
        ("dump", live, "emb", "out.csv", "--scratch", url),
        ("load", live, "emb", url),
        ("verify", url),
        ("serve", "--dir", url, "--listen", "127.0.0.1:0"),
    ]:
        assert "is a URL" in cli(*arguments, cwd=tmp_path, status=1, timeout=20).stderr, arguments
    cli("load", url, "emb", "rows.csv", cwd=tmp_path, status=1)
    assert set(tmp_path.iterdir()) == before


def test_a_loaded_save_may_be_overwritten_in_place_at_once(kv, tmp_path):
    rows = np.random.default_rng(0).random((100_000, 128), np.float32)
    kv.create_sparse("emb", 128).assign(range(len(rows)), rows)
    kv.save_all(tmp_path / "save")
    run_python(
        """
        import os, pathlib, sys
        import sparsekv as skv
        root = pathlib.Path(sys.argv[1])
        kv = skv.LargeScaleKV(root / "data")
        kv.load_all(root / "save")
        for part in (root / "save").glob("part-*"):
            with part.open("r+b") as file:
                file.write(b"overwritten")
        os._exit(0)
        """,
        tmp_path,
    )
    assert {part.stat().st_nlink for part in (tmp_path / "save").iterdir()} == {1}
    shutil.rmtree(tmp_path / "save")
    with skv.LargeScaleKV(tmp_path / "data") as reopened:
        assert (reopened["emb"].pull(range(len(rows))) == rows).all()


def test_deleting_a_save_leaves_other_files(store, tmp_path):
    emb = store.create_sparse("emb", 1)
    for name in "alone", "beside":
        for key in range(2):
            emb.push([key], [1])
            store.save_all(tmp_path / name, incremental=True, attachment=b"state")
    (tmp_path / "beside" / "notes.txt").write_text("mine")
    for name in "alone", "beside":
        store.delete_save(tmp_path / name)
        with pytest.raises(skv.FileError, match="no save at"):
            store.delete_save(tmp_path / name)
    assert not (tmp_path / "alone").exists()
    assert [path.name for path in (tmp_path / "beside").iterdir()] == ["notes.txt"]
    store.save_all(tmp_path / "alone", incremental=True)
    assert len(saved(tmp_path / "alone")) == 2


def test_a_client_cannot_delete_a_save_outside_the_root(kv, client, tmp_path_factory):
    kv.create_sparse("emb", 1).push([1], [1])
    kv.save_all(outside := tmp_path_factory.mktemp("outside"))
    with pytest.raises(skv.AccessError, match="save root"):
        client.delete_save(outside)
    assert len(saved(outside)) == 1
