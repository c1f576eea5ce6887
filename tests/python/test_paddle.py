"""PaddlePaddle's files. tests/fixtures/paddle/README.md says which of them Paddle itself wrote."""

import gzip
import json
import os
import shutil
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparsekv as skv
from support import PLAIN_SGD, ROOT, cli, contents, isolated, run, saved

FIXTURES = ROOT / "tests" / "fixtures" / "paddle"
# Flags that load needs, and the state after the first weight and after the embedding.
TABLES = {
    "naive": ([], []),
    "adagrad": ([], ["g2sum"]),
    "std_adagrad": (["--optimizer", "paddle_std_adagrad"], ["g2sum"]),
    "adam": (["--optimizer", "paddle_adam"], ["exp_avg", "exp_avg_sq", "beta1_pow", "beta2_pow"]),
    "shared_adam": (
        ["--optimizer", "paddle_shared_adam"],
        ["exp_avg", "exp_avg_sq", "beta1_pow", "beta2_pow"],
    ),
}


def lines_of(directory):
    """Each key's values, but for the slot and the delta."""
    rows = {}
    for file in directory.iterdir():
        for key, _, unseen, _, *rest in map(
            bytes.split, gzip.decompress(file.read_bytes()).splitlines()
        ):
            assert int(key) % 4 == int(file.stem[-5:])
            rows[int(key)] = np.float32([unseen, *rest]).tolist()
    return rows


@pytest.mark.parametrize("rule", TABLES)
def test_a_real_table_loads_and_is_written_back(tmp_path, rule):
    flags, state = TABLES[rule]
    theirs = lines_of(FIXTURES / rule / "000")
    assert (
        f"{len(theirs)} rows of dim 5"
        in cli("load", tmp_path / "save", "emb", FIXTURES / rule, *flags).stdout
    )
    with skv.open(tmp_path / "save") as store:
        for key, values in theirs.items():
            row = store["emb"].pull(key, columns=list(store.stats().variables["emb"].columns))
            ours = [row["age"], row["show"], row["click"], row["weights"][:1]]
            ours += [row[f"embed_{name}"] for name in state]
            if row["extended"]:
                ours += [row["weights"][1:], *(row[name] for name in state)]
            assert np.concatenate(ours).tolist() == values
    cli("dump", tmp_path / "save", "emb", tmp_path / "out", "--format", "paddle", "--shards", 4)
    assert lines_of(tmp_path / "out" / "000") == theirs


@pytest.mark.parametrize("rule", TABLES)
def test_paddle_loads_what_we_write(tmp_path, rule):
    if "SPARSEKV_PADDLE_PYTHON" not in os.environ:
        pytest.skip("set SPARSEKV_PADDLE_PYTHON to a Python that has paddlepaddle==2.6.2")
    cli("load", tmp_path / "save", "emb", FIXTURES / rule, *TABLES[rule][0])
    cli("dump", tmp_path / "save", "emb", tmp_path / "ours", "--format", "paddle", "--shards", 4)
    job = [os.environ["SPARSEKV_PADDLE_PYTHON"], FIXTURES / "job.py", tmp_path / "theirs"]
    run(isolated([*job, "--rule", rule, "--load", tmp_path / "ours"]), cwd=tmp_path)
    assert lines_of(tmp_path / "theirs" / "000") == lines_of(FIXTURES / rule / "000")


def test_a_real_table_with_double_counts(tmp_path):
    load = ["load", tmp_path / "save", "emb", FIXTURES / "double"]
    assert "--format paddle-double" in cli(*load, status=1).stderr
    cli(*load, "--format", "paddle-double")
    text = b"".join(gzip.decompress(f.read_bytes()) for f in (FIXTURES / "double/000").iterdir())
    columns = ["age", "show", "click", "weights", "embed_g2sum", "g2sum"]
    with skv.open(tmp_path / "save") as store:
        for key, *values in map(bytes.split, text.splitlines()):
            unseen, _, show, click, w, g, _, gx, *x = [*map(float, values), *[0] * 5][:12]
            row = np.concatenate(list(store["emb"].pull(int(key), columns=columns).values()))
            assert_array_equal(row, np.float32([unseen, show, click, w, *x, g, gx]))


def test_what_the_files_do_not_say_is_asked_for(kv, tmp_path):
    error = cli("load", tmp_path / "save", "emb", FIXTURES / "adam", status=1).stderr
    assert "paddle_adam (dim 5), --optimizer paddle_shared_adam (dim 11)" in error
    (tmp_path / "part-000-00000").write_text("42 1 0 1.1 2 1 -0.5 0.04\n")
    load = ["load", tmp_path / "short", "emb", tmp_path / "part-000-00000"]
    assert (
        "--embed-optimizer and --dim" in cli(*load, "--optimizer=paddle_adagrad", status=1).stderr
    )
    cli(*load, "--optimizer=paddle_adagrad", "--embed-optimizer=paddle_adagrad", "--dim=3")
    assert saved(tmp_path / "short") == {42: [-0.5, 0, 0]}
    emb = kv.create_sparse("emb", 5, optimizer=skv.PaddleAdam(0.5), accessor=skv.ClickThrough())
    assert len(kv.load_file("emb", FIXTURES / "adam")) == 70 and emb.spec.optimizer.lr == 0.5
    shutil.copytree(FIXTURES / "adagrad", tmp_path / "copy")
    (tmp_path / "copy/000/part-000-00001.gz").unlink()
    with pytest.raises(skv.ArgumentError, match="no file for shard 1"):
        kv.load_file("other", tmp_path / "copy")


@pytest.mark.parametrize("lost", ["part-001-*", "part-*-00003.gz"])
def test_a_table_without_its_last_files_is_refused(tmp_path, lost):
    shutil.copytree(FIXTURES / "adagrad", tmp_path / "copy")
    for file in (tmp_path / "copy/000").glob(lost):
        file.unlink()
    load = ["load", tmp_path / "save", "emb", tmp_path / "copy"]
    assert "belong to a table of 4 shards" in cli(*load, status=1).stderr
    assert "--shards says that there are 4" in cli(*load, "--shards", 4, status=1).stderr
    assert not (tmp_path / "save").exists()


def test_a_dense_table_without_its_last_file_is_refused(kv, tmp_path):
    for server in range(2):
        (tmp_path / f"part-00{server}").write_text("0.5\n1.5\n")
    with pytest.raises(skv.ArgumentError, match="lacks its last server's files"):
        kv.load_file("w", tmp_path)
    (tmp_path / "part-002").write_text("2.5\n")
    assert kv.load_file("w", tmp_path).pull().tolist() == [0.5, 1.5, 0.5, 1.5, 2.5]


def test_a_whole_table_whose_ids_look_like_part_of_one(kv, tmp_path):
    emb = kv.create_sparse("emb", 2)
    emb.assign([8 * i + i % 2 for i in range(50)], np.ones((50, 2)))
    emb.dump(tmp_path / "000", format="paddle", shards=2)
    load = ["load", tmp_path / "save", "emb", tmp_path / "000", "--optimizer", "paddle_adagrad"]
    assert "say so with --shards 2" in cli(*load, status=1).stderr
    cli(*load, "--shards", 2)
    assert saved(tmp_path / "save") == contents(emb)


def test_any_variable_can_be_written_for_paddle(kv, tmp_path):
    emb = kv.create_sparse("emb", 3, optimizer=skv.Adam())
    emb.push(np.arange(-500, 500), np.ones((1000, 3)))
    emb.dump(tmp_path / "007", format="paddle", shards=300)
    assert len(list((tmp_path / "007").iterdir())) == 300
    cli("load", tmp_path / "save", "emb", tmp_path / "007", "--optimizer", "paddle_adagrad")
    assert saved(tmp_path / "save") == contents(emb)
    with pytest.raises(skv.ArgumentError, match="not empty"):
        emb.dump(tmp_path / "007", format="paddle")


def test_a_real_dense_table(kv):
    table = FIXTURES / "adagrad" / "001"
    theirs = np.concatenate([np.loadtxt(file, np.float32) for file in sorted(table.iterdir())])
    columns = kv.load_file("w", table).pull(columns=["weights", "exp_avg", "exp_avg_sq"])
    assert_array_equal(np.stack(list(columns.values()), 1), theirs)


def test_common_sparse_table(kv, tmp_path):
    (shard := tmp_path / "emb.shard").mkdir()
    for block, text in enumerate(
        [
            "4\t9\t2\t1\t1,2,3,4,5,6,0.9,0.99,1\n6\t1\t0\t0\t0,0,0,0,0,0,1,1,1\n",
            "5\t7,8,0,0,0,0,1,1,1\n",
        ]
    ):
        (shard / f"emb.block{block}.txt").write_text(text)
        names = "Param,Moment1,Moment2,Beta1Pow,Beta2Pow,LearningRate"
        (shard / f"emb.block{block}.meta").write_text(
            f"# a table\nparam=emb\nrow_names={names}\nrow_dims=2,2,2,1,1,1\n"
        )
    kv.create_sparse("emb", 2, optimizer=skv.Adam(), admission=skv.MinCount(2), expiry=skv.Idle(5))
    emb = kv.load_file("emb", tmp_path)
    assert contents(emb) == {4: [1, 2], 5: [7, 8]}
    state = emb.pull(4, columns=["exp_avg", "exp_avg_sq", "count", "age"])
    assert np.concatenate(list(state.values())).tolist() == [3, 4, 5, 6, 9, 2]


def test_large_scale_kv(kv, tmp_path):
    real = (FIXTURES / "selected_rows" / "Param").read_bytes()
    expected = {5: [0.125, 0.25], 2**40 + 1: [0.375, 0.5], -7: [0.625, 0.75]}
    assert contents(kv.load_file("plain", FIXTURES / "selected_rows")) == expected
    for scale, name in enumerate(["Param", "Moment1", "Moment2"]):
        (tmp_path / name).write_bytes(real[:-24] + struct.pack("6f", *[scale] * 6))
    assert kv.load_file("emb", tmp_path).pull(5, columns=["exp_avg_sq"])["exp_avg_sq"].tolist() == [
        2,
        2,
    ]
    (tmp_path / "Moment1").write_bytes(real.replace(b"\5\0", b"\6\0", 1))
    with pytest.raises(skv.ArgumentError, match="different ids"):
        kv.load_file("emb", tmp_path)


def test_train_reads_multislot_lines(tmp_path):
    ids = np.random.default_rng(0).integers(2, 50, 3000)
    lines = [
        f"1 1 1 {id % 2} 2 {id} {2**63 + id} {'0' if id % 3 else '1 99'}\n" for id in ids.tolist()
    ]
    data = tmp_path / "part-0"
    data.write_bytes(gzip.compress("".join(lines).encode()))
    (tmp_path / "feed").write_text(
        "".join(f'slots {{\n name: "{n}"\n}}\n' for n in ["show", "y", "a", "b"])
    )
    for flags in (
        [],
        ["--label", 1],
        ["--slots", tmp_path / "feed", "--label", "Y", "--ignore", "b"],
    ):
        result = json.loads(cli("train", data, "--json", *flags).stdout)
        assert (result["examples"], result["rows"]) == (3000, 96 if "b" in flags else 98)
        assert result["auc"] > 0.99
    data.write_text("".join(["1 1 1 0 1 5\n", *lines]))
    assert "line 1: it has 3 slots, and 4 are expected" in cli("train", data, status=1).stderr


def test_train_reads_a_real_multislot_file(paddle_data):
    data = paddle_data / "multislot_part-0000"
    ids = set()
    for line in data.read_text().splitlines():
        fields = iter(line.split())
        slots = [[next(fields) for _ in range(int(count))] for count in fields]
        # The first two slots are the show and the click.
        ids.update(*slots[2:])
    # Without the slots' names, the show, which is always 1, counts as one more id.
    named = ["--slots", paddle_data / "multislot_data_feed.prototxt"]
    for flags, rows in [(named, len(ids)), ([], len(ids) + 1)]:
        result = json.loads(cli("train", data, "--json", *flags).stdout)
        assert (result["examples"], result["rows"]) == (100, rows)


def test_real_feature_keys_are_summed_and_survive_paddles_format(store, paddle_data, tmp_path):
    keys = np.array([*map(int, (paddle_data / "feasign_keys.txt").read_text().split())], np.uint64)
    distinct, counts = np.unique(keys, return_counts=True)
    assert len(distinct) < len(keys) and distinct.max() >= 2**63
    emb = store.create_sparse("emb", 3, **PLAIN_SGD)
    emb.push(keys, np.ones((len(keys), 3)))
    expected = {
        int(key): [-count] * 3 for key, count in zip(distinct.view(np.int64), counts, strict=True)
    }
    assert contents(emb) == expected
    emb.dump(tmp_path / "000", format="paddle", shards=4)
    assert lines_of(tmp_path / "000").keys() == set(distinct.tolist())
    cli("load", tmp_path / "save", "emb", tmp_path / "000", "--optimizer", "paddle_adagrad")
    assert saved(tmp_path / "save") == expected
