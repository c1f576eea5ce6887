"""dump and load, in every format but Paddle's."""

import gzip
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from gensim.models import KeyedVectors
from numpy.testing import assert_array_equal

import sparsekv as skv
from support import COMMAND, Servers, cli, contents, saved, tree

NAMES = ["t.csv", "t.tsv", "t.txt", "glove.txt", "t.vec", "t.bin", "t.npy", "t.safetensors"]
ROWS = {1: [0.5, -1.25], -7: [2.0, 1e-3]}
# gensim leaves a file without a header open.
pytestmark = pytest.mark.filterwarnings("ignore:.*glove:pytest.PytestUnraisableExceptionWarning")
EXPECTED = {key: np.float32(row).tolist() for key, row in ROWS.items()}


def awkward_table(dim):
    rng = np.random.default_rng(dim)
    keys = np.append(rng.integers(-(2**63), 2**63, 500), [0, 1, -1, 2**63 - 1, -(2**63)])
    rows = rng.integers(2**32, size=(keys.size, dim), dtype=np.uint32).view(np.float32)
    rows[~np.isfinite(rows)] = 1
    rows.flat[:7] = [1e-38, 1e-45, -0.0, 0.1, 3.4028235e38, 16777216, 0]
    return keys, rows


@pytest.mark.parametrize("name", [*NAMES, *(f"{name}.gz" for name in NAMES), "t.parquet"])
def test_a_dump_reloads_bit_for_bit(kv, tmp_path, name):
    for dim in (1, 2, 33):
        keys, rows = awkward_table(dim)
        emb = kv.create_sparse(f"emb{dim}", dim)
        emb.assign(keys, rows)
        assert emb.dump(tmp_path / name) == keys.size
        # The name plays no part in reading.
        path = tmp_path / name if "npy" in name else (tmp_path / name).rename(tmp_path / "file")
        copy = kv.load_file(f"copy{dim}", path)
        assert len(copy) == keys.size and copy.pull(keys).tobytes() == rows.tobytes()


@pytest.mark.parametrize("name", [*(n for n in NAMES if n != "glove.txt"), "t.parquet"])
def test_an_empty_table_keeps_its_width(kv, tmp_path, name):
    kv.create_sparse("emb", 3).dump(tmp_path / name)
    copy = kv.load_file("copy", tmp_path / name)
    assert (len(copy), copy.dim) == (0, 3)


def test_other_programs_read_our_files(kv, tmp_path):
    keys, rows = awkward_table(5)
    emb = kv.create_sparse("emb", 5)
    emb.assign(keys, rows)
    for name in [*NAMES, "t.parquet"]:
        emb.dump(tmp_path / name)
    tokens = [str(key) for key in keys.view(np.uint64)]
    for name, how in [("t.txt", {}), ("t.bin", {"binary": True}), ("glove.txt", {"no_header": 1})]:
        assert (
            KeyedVectors.load_word2vec_format(tmp_path / name, **how)[tokens].tobytes()
            == rows.tobytes()
        )
    tensors = safetensors.numpy.load_file(tmp_path / "t.safetensors")
    table = pq.read_table(tmp_path / "t.parquet")
    for its_keys, its_rows in [
        (np.load(tmp_path / "t.keys.npy"), np.load(tmp_path / "t.npy")),
        (tensors["keys"], tensors["weights"]),
        (table["key"].to_numpy(), np.float32(table["weights"].to_pylist())),
    ]:
        assert sorted(its_keys) == sorted(keys)
        assert_array_equal(its_rows, emb.pull(its_keys))


@pytest.mark.parametrize(
    ("name", "rows", "dim"),
    [
        ("word2vec_pre_kv_c", 1750, 10),
        ("test_glove.txt", 76, 50),
        ("lee_fasttext.vec", 1762, 10),
        ("pang_lee_polarity_fasttext.vec", 1694, 100),
        ("euclidean_vectors.bin", 2747, 10),
    ],
)
def test_real_embeddings(kv, embeddings, tmp_path, name, rows, dim):
    emb = kv.load_file("emb", embeddings / name, keys="text")
    assert (len(emb), emb.dim) == (rows, dim)
    how = {"binary": name.endswith(".bin"), "no_header": "glove" in name, "encoding": "latin1"}
    theirs = KeyedVectors.load_word2vec_format(embeddings / name, **how)
    keys = skv.hash_keys([token.encode("latin1") for token in theirs.index_to_key])
    assert_array_equal(emb.pull(keys, missing="zeros"), theirs.vectors)
    emb.dump(tmp_path / "out.vec")
    ours = KeyedVectors.load_word2vec_format(tmp_path / "out.vec")
    assert_array_equal(ours[[str(key) for key in keys.view(np.uint64)]], theirs.vectors)


def test_arrays_as_other_programs_write_them(kv, tmp_path):
    keys, rows = np.int32([5, -3, 9]), np.float64([[1, 2], [3, 4], [5, 0.5]])
    path = tmp_path / "t.npy"
    for array in (rows, np.asfortranarray(rows), rows.astype(np.float16)):
        np.save(path, array)
        assert contents(kv.load_file("emb", path)) == dict(enumerate(rows.tolist()))
    expected = dict(zip(keys.tolist(), rows.tolist(), strict=True))
    np.save(tmp_path / "t.keys.npy", keys)
    assert contents(kv.load_file("emb", path)) == expected
    tensors = {
        "weights": torch.tensor(rows).bfloat16(),
        "keys": torch.tensor(keys),
        "x": torch.ones(1),
    }
    safetensors.torch.save_file(tensors, tmp_path / "t.st")
    assert contents(kv.load_file("emb", tmp_path / "t.st")) == expected
    for columns in ({"v": list(rows), "ID": keys}, {"key": keys, "a": rows[:, 0], "b": rows[:, 1]}):
        pq.write_table(pa.table(columns), tmp_path / "t.pq")
        assert contents(kv.load_file("emb", tmp_path / "t.pq")) == expected


@pytest.mark.parametrize(
    ("array", "keys", "phrase"),
    [
        (np.ones((2, 2), np.int64), None, "floating-point"),
        (np.ones((2, 2), ">f4"), None, "little-endian"),
        (np.float64([[1, 1], [1, 1e300]]), None, r"t.npy, index 1: .*inf"),
        (np.ones((2, 2)), np.arange(3), "has 2 rows"),
        (np.ones((2, 2)), np.ones(2), "integers"),
        (np.ones((2, 2)), np.int64([4, 4]), "index 1: its key is repeated from .*index 0"),
    ],
)
def test_a_bad_array(kv, tmp_path, array, keys, phrase):
    np.save(tmp_path / "t.npy", array)
    if keys is not None:
        np.save(tmp_path / "t.keys.npy", keys)
    with np.errstate(over="ignore"), pytest.raises(skv.ArgumentError, match=phrase):
        kv.load_file("emb", tmp_path / "t.npy")
    assert kv.variables() == []


@pytest.mark.parametrize(
    ("columns", "phrase"),
    [
        ({"key": [1, None], "v": [[1.0], [2.0]]}, "t.parquet, index 1: key is null"),
        ({"key": [1, 2], "v": [[1.0], [2.0, 3.0]]}, "t.parquet, index 1: it has 2 values"),
        ({"key": [1, 1], "v": [[1.0], [2.0]]}, "t.parquet, index 1: its key is repeated"),
        ({"key": ["a"], "v": [[1.0]]}, 'keys="text"'),
        ({"a": [1], "b": ["x"]}, "needs one list of floats"),
        ({"key": np.float32([2**24]), "v": [[1.0]]}, "has rounded them"),
    ],
)
def test_a_bad_parquet_file(kv, tmp_path, columns, phrase):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(skv.ArgumentError, match=phrase):
        kv.load_file("emb", tmp_path / "t.parquet")


@pytest.mark.parametrize(
    "text",
    [
        "1,0.5,-1.25\n-7,2,0.001",
        "\ufeffKEY,A,B\r\n\r\n1,0.5,-1.25\r\n18446744073709551609,2,1E-3\r\n\r\n",
        "Export of May, 2024\n\nkey;a;b\n1;0,5;-1,25\n;;\n-7;2;0,001\n",
        'Table 1,,,\n"Id","a","b",\n"1","0,5","-1,25",\n"-7"," 2 ","0,001",\n',
        "id\tthe first\tthe second \n1\t0,5\t-1,25 \n-7\t+2\t,001\t\n",
        "1, 0.5, -1.25\r-7, 2, 0.001\r",
        "key,0,1\n1,0.5,-1.25\n-7,2,0.001\n",
        ",0,1\n1.0,0.5,-1.25\n-7.0,2,0.001\n",
        ",key,a,b\n0,1,0.5,-1.25\n1,-7,2,0.001\n",
        "index,user_id,a,b\n0,1,0.5,-1.25\n1,-7,2,0.001\n",
        "# key a b\n1 0.5 -1.25\n-7 2 0.001\n",
        "0,1,word\n0.5,-1.25,1\n2,0.001,-7\n",
        "a,b,Key\n0.5,-1.25,1\n2,0.001,-7\n",
        "My vectors\n2 2 \n1 0.5 -1.25 \n\n-7 2 0.001 \n",
        "1\t0,5 -1,25\n-7\t2 0,001\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_as_people_save_it(kv, tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert contents(kv.load_file("emb", tmp_path / "file")) == EXPECTED


@pytest.mark.parametrize("shape", [b"%s 1.5 2\n", b'"%s",1.5,2\n', b"%s\t1.5\t2\n"])
def test_any_token_is_a_text_key(tmp_path, shape):
    tokens = [
        t.encode() for t in ["猫", "кот", "a\xa0b", "\xa0", "a\xa0", "a", ". . .", "[CLS]", "5"]
    ]
    tokens.append(b"caf\xe9")
    (tmp_path / "file").write_bytes(b"".join(shape % token for token in tokens))
    load = ["load", tmp_path / "save", "emb", tmp_path / "file"]
    assert "line 1" in (error := cli(*load, status=1).stderr) and "--keys text" in error
    assert not (tmp_path / "save").exists()
    cli(*load, "--keys", "text")
    assert saved(tmp_path / "save") == {int(key): [1.5, 2] for key in skv.hash_keys(tokens)}
    assert (
        cli("get", tmp_path / "save", "emb", "[CLS]", "--keys", "text").stdout
        == "[CLS]\t1.5\t2.0\n"
    )


BAD_FILES = [
    (b"key,a,b\n1,1,2\n2,1\n3,1,2\n", "line 3: it has 1 values, and 2 are expected"),
    (b"1 0.5\n2 1 2\n3 1 2\n", "line 1: it has 1 values"),
    (b"1,1,x\n2,1,2\n", 'line 1: "x" is not a number'),
    (
        b"3 2\n1 1 2\n2 1 2\n",
        "line 1: the header promises 3 rows, and the file ends at line 3 with 2",
    ),
    (b"1 2\n1 1 2\n2 1 2\n", "line 3: the header promises only 1"),
    (b"5,1,2\n6,1,2\n5,1,2\n", "line 3: its key is repeated from"),
    (b"1.2E+17,1,2\n", 'line 1: the key "1.2E+17" looks like an id that a spreadsheet'),
    (b"18446744073709551616,1,2\n", "line 1: the key"),
    (b"1,1,2\n2,nan,2\n", 'line 2: "nan" is not a finite'),
    (b"1,1,2\n2,1e39,2\n", 'line 2: "1e39" is not a finite'),
    (b"key,a,b\n1,0,5,0,25\n", "line 2: it has 4 values"),
    (b"1" + b",1" * 20_000, "line 1: a row may have 1 to 16384"),
    (b"1,1,2\n" + b"9" * 3_000_000, "line 2: it is longer than"),
    (b"2 2\n1 " + bytes(8) + b"\n2 " + bytes(5), "row 2: the file ends"),
    (gzip.compress(b"1,1,2\n")[:-3], "gzip data is damaged"),
    (b"\n \n", "is empty"),
    (b"error,code,message\nauth,denied,no\n", "line 1: the key"),
    (b"key,a,b\nx,NA,no\n2,1,2\n", "line 2: the key"),
    (b"id,key,a,b\n0,2,1,2\n", "line 1: more than one column"),
    (b"0,1,2\n5,0.5,2\n", "line 1: it may be a header or a row"),
    (b"1 0.5,1.5,2.5\n", "same delimiter"),
    (b'1,"1,234",2\n2,2.5,1\n', "line 2: the file has decimal points"),
    (b"1,1,2,3\n", "rows of dim 2, and the file rows of dim 3"),
]


@pytest.mark.parametrize("kind", ["save", "data", "servers"])
def test_a_failed_load_names_its_cause_and_changes_nothing(request, tmp_path, kind):
    if kind == "servers":
        store, location = (
            request.getfixturevalue("client"),
            "grpc://" + request.getfixturevalue("servers").addresses,
        )
    else:
        store, location = skv.LargeScaleKV(tmp_path / "data"), tmp_path / kind
    store.create_sparse("emb", 2).assign(list(ROWS), list(ROWS.values()))
    store.save_all(tmp_path / "save")
    store.close()
    before = tree(tmp_path / "save")
    (tmp_path / "scratch").mkdir()
    for text, phrase in BAD_FILES:
        (tmp_path / "bad").write_bytes(text)
        error = cli(
            "load", location, "emb", tmp_path / "bad", "--scratch", tmp_path / "scratch", status=1
        ).stderr
        assert phrase in error and ("dim 3" in phrase or str(tmp_path / "bad") in error)
    assert tree(tmp_path / "save") == before and not list((tmp_path / "scratch").iterdir())
    cli("diff", location, tmp_path / "save")


def test_a_load_replaces_the_rows_and_keeps_the_spec(store, tmp_path):
    emb = store.create_sparse(
        "emb", 2, optimizer=skv.Adam(), admission=skv.MinCount(5), expiry=skv.Idle(2)
    )
    spec = emb.spec
    emb.shrink(now=100)
    emb.assign([3], [[1, 1]])
    (tmp_path / "file").write_text("1,0.5,-1.25\n-7,2,0.001")
    store.load_file("emb", tmp_path / "file")
    assert (contents(emb), emb.spec, emb.shrink(now=101)) == (EXPECTED, spec, 0)


def test_a_save_loads_into_every_kind_of_store(kv, tmp_path):
    emb = kv.create_sparse("old", 64, optimizer=skv.Adam(), admission=skv.MinCount(2))
    emb.push(np.arange(60_000) % 40_000, np.ones((60_000, 64)))
    kv.save_all(tmp_path / "source")
    emb.erase([1])
    kv.save_all(tmp_path / "source", incremental=True)
    skv.LargeScaleKV(tmp_path / "data").close()
    (tmp_path / "root").mkdir()
    with Servers(tmp_path / "root", 2) as servers:
        for location in (tmp_path / "new", tmp_path / "data", f"grpc://{servers.addresses}"):
            assert "19,999 rows" in cli("load", location, "old", tmp_path / "source").stdout
            cli("diff", location, tmp_path / "source")
        for server in servers:
            server.kill()
            server.start()
        cli("diff", location, tmp_path / "source")
    cli("load", tmp_path / "new", "emb", tmp_path / "source")
    assert saved(tmp_path / "new") == saved(tmp_path / "new", "old") == contents(emb)


def test_a_save_of_three_stopped_servers_dumps_each_key_once(tmp_path):
    with Servers(tmp_path, 3) as servers, skv.connect(servers.addresses) as client:
        client.create_sparse("emb", 1).assign(range(5000), np.arange(5000))
        client.save_all("save")
    before = tree(tmp_path)
    lines = cli("dump", tmp_path / "save", "emb", "-").stdout.splitlines()
    assert sorted(lines[1:]) == sorted(f"{key},{key}.0" for key in range(5000))
    shares = [
        cli("dump", tmp_path / f"server-{index}", "emb", "-", "--partial") for index in range(3)
    ]
    assert sorted(x for share in shares for x in share.stdout.splitlines()[1:]) == sorted(lines[1:])
    assert "server 1 of 3" in shares[1].stderr and tree(tmp_path) == before


@pytest.mark.parametrize("format", ["tsv", "word2vec-binary", "safetensors"])
def test_pipes(kv, tmp_path, format):
    kv.create_sparse("emb", 9).assign(*awkward_table(9))
    kv.save_all(tmp_path / "a")
    dump = [COMMAND, "dump", tmp_path / "a", "emb", "-", "--format", format]
    packed = gzip.compress(subprocess.run(dump, capture_output=True, check=True).stdout)
    subprocess.run([COMMAND, "load", tmp_path / "b", "emb", "-"], input=packed, check=True)
    cli("diff", tmp_path / "a", tmp_path / "b")


def test_a_dense_variable_is_an_npy_file(store, tmp_path):
    value = np.random.default_rng(0).normal(size=(50, 70)).astype(np.float32)
    w = store.create_dense("w", value, optimizer=skv.Adam())
    w.dump(tmp_path / "w.npy")
    assert_array_equal(np.load(tmp_path / "w.npy"), value)
    np.save(tmp_path / "w.npy", 2 * value)
    assert_array_equal(store.load_file("w", tmp_path / "w.npy").pull(), 2 * value)
    assert w.spec.optimizer == skv.Adam()
    with pytest.raises(skv.ArgumentError, match="npy"):
        w.dump(tmp_path / "w.csv")
