"""Tables as users hold them. Where an error gives advice, the test follows it."""

import csv
import json
import logging
import re
import shlex
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

import sparsekv as skv
from support import ROOT, cli, contents, saved

A, B = [0.5, -1.25], [2.5, 0.125]
MATRIX = np.float32([A, B])
BY_ID, BY_ROW = {7: A, 9: B}, {0: A, 1: B}


def by_text(rows):
    return dict(zip(skv.hash_keys(list(rows)).tolist(), rows.values(), strict=True))


BY_WORD = by_text({"cat": A, "dog": B})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names").write_text("cat\ndog\n")


def write(text, name="file"):
    with open(name, "w", newline="") as file:
        file.write(text)
    return name


def load(path, *flags):
    """Returns the rows, and what the command said about them."""
    shutil.rmtree("save", ignore_errors=True)
    said = cli("load", "save", "emb", path, *flags).stderr
    return saved("save"), said


def refusal(path, *flags):
    return cli("load", "refused", "emb", path, *flags, status=1).stderr


def follow(path, advice, *flags):
    """Loads with `advice`, once the error has been seen to give it."""
    assert advice in refusal(path, *flags)
    return load(path, *flags, *shlex.split(advice))[0]


@pytest.mark.parametrize("stem", ["e", "dim_"])
def test_numbered_weights_are_read_in_the_order_of_their_numbers(stem):
    columns = {"id": 7} | dict(sorted((f"{stem}{i}", i + 0.5) for i in range(12)))
    expected = {7: [i + 0.5 for i in range(12)]}
    write(",".join(columns) + "\n" + ",".join(map(str, columns.values())) + "\n")
    rows, said = load("file")
    assert rows == expected and f'weights in the order "{stem}0", "{stem}1", "{stem}2"' in said

    pq.write_table(pa.table({name: [value] for name, value in columns.items()}), "file.parquet")
    with skv.LargeScaleKV() as store:
        store.load_file("emb", "file.parquet")
        assert contents(store["emb"]) == expected


def test_weights_with_unlike_names_keep_the_files_order():
    assert load(write("id,b1,a0\n7,0.5,-1.25\n9,2.5,0.125\n"))[0] == BY_ID


def test_a_row_of_totals_is_not_taken_for_a_word():
    rows = "word,x,y\na,0.5,1\nb,0.25,2\nc,1.5,4\n"
    assert "line 5: it has the sums" in refusal(write(rows + "Total,2.25,7\n"), "--keys", "text")
    assert len(load(write(rows + "Total,2.25,6\n"), "--keys", "text")[0]) == 4


def test_an_id_may_have_full_width_digits():
    assert load(write("id,x,y\n\uff17,0.5,-1.25\n9,2.5,0.125\n"))[0] == BY_ID


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_quotes_in_tokens_are_letters(delimiter):
    tokens = [f"t{i}" for i in range(3000)]
    tokens[999], tokens[1249], tokens[5], tokens[-1] = '"the', 'end"', '"a"b', '"'
    if delimiter == "\t":
        tokens[2000], tokens[2001] = '"t7"', '""'
    write("".join(f"{token}{delimiter}{i}.5{delimiter}1\n" for i, token in enumerate(tokens)))
    expected = by_text({token: [i + 0.5, 1] for i, token in enumerate(tokens)})
    assert len(expected) == 3000 and load("file", "--keys", "text")[0] == expected


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_quotes_that_a_csv_writer_added_are_not(delimiter, quoting):
    rows = {token: [i + 0.5, 1] for i, token in enumerate(["a", '"a', '"a"', "a,b", "a\nb", "b"])}
    with open("file", "w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([token, *row] for token, row in rows.items())
    assert load("file", "--keys", "text")[0] == by_text(rows)


@pytest.mark.parametrize(
    ("header", "index", "key"),
    [
        (",movieId,e0,e1", (0, 1), '"movieId"'),
        (",movieId,0,1", (40, 3), '"movieId"'),
        (",movieid,e0,e1", (40, 3), '"movieid"'),
        (",movie,e0,e1", (0, 1), '"movie"'),
        (",movie,0,1", (0, 1), '"movie"'),
        ("Unnamed: 0,Item ID,centroid,e1", (0, 1), '"Item ID"'),
    ],
)
def test_a_data_frames_index_is_not_the_key(kv, header, index, key):
    rows, said = load(write(f"{header}\n{index[0]},7,0.5,-1.25\n{index[1]},9,2.5,0.125\n"))
    assert rows == BY_ID == contents(kv.load_file("emb", "file"))
    assert f"as CSV with a header, keys from column {key}, leaving out" in said and "dim 2" in said


@pytest.mark.parametrize(
    ("text", "advice", "expected"),
    [
        ("cat,0.5,-1.25\ndog,2.5,0.125\n", "--keys text", BY_WORD),
        (",name,a,b\n0,cat,0.5,-1.25\n1,dog,2.5,0.125\n", "--keys text", BY_WORD),
        ("user_id,item_id,a,b\n7,1,0.5,-1.25\n9,1,2.5,0.125\n", '--key-column "user_id"', BY_ID),
        (",film,a,b\n40,7,0.5,-1.25\n3,9,2.5,0.125\n", '--key-column "film"', BY_ID),
        (",n,a\n7,1,0.5\n9,4,2.5\n", "--key-column 0", {7: [1, 0.5], 9: [4, 2.5]}),
        (",title,a,b\n7,Heat,0.5,-1.25\n9,Up,2.5,0.125\n", "--key-column 0", BY_ID),
        (",title,0,1\n7,Heat,0.5,-1.25\n9,Up,2.5,0.125\n", "--key-column 0", BY_ID),
        ("sku,brand_id,a,b\n7,1,0.5,-1.25\n9,1,2.5,0.125\n", '--key-column "sku"', BY_ID),
        ("0.5,-1.25,7\n2.5,0.125,9\n", "--key-column 2", BY_ID),
        ("0.5,3\n2.5,4\n", "--key-column none", {0: [0.5, 3], 1: [2.5, 4]}),
        ("7,0.5,-1.25\n9,2.5,0.125\n7,1,1\n", "--keep-first", BY_ID),
        ("id,u,v\n7,[0.5 -1.25],[1]\n9,[2.5 0.125],[2]\n", '--source "u"', BY_ID),
        ("7 1\n9 2\n", "--format glove", {7: [1], 9: [2]}),
    ],
)
def test_advice_gives_the_right_rows(kv, text, advice, expected):
    assert follow(write(text), advice) == expected
    flag, *value = shlex.split(advice)
    name, value = flag[2:].replace("-", "_"), value[0] if value else True
    value = int(value) if str(value).isdigit() else value
    with pytest.raises(skv.ArgumentError, match=f"{name}={json.dumps(value).replace('tr', 'Tr')}"):
        kv.load_file("emb", "file")
    assert contents(kv.load_file("emb", "file", **{name: value})) == expected


@pytest.mark.parametrize(
    "text",
    [
        "0.5\t-1.25\n2.5\t0.125\n",
        "5.000000000000000000e-01 -1.25e+00\n2.5e+00 1.25e-01\n",
        "e0,e1\n0.5,-1.25\n2.5,0.125\n",
        "0,1\n0.5,-1.25\n2.5,0.125\n",
        "0,5;-1,25\n2,5;0,125\n",
        "[0.5, -1.25]\n[2.5, 0.125]\n",
    ],
)
def test_a_matrix_without_keys(kv, text):
    rows, said = load(write(text))
    assert rows == BY_ROW and "no key column" in said
    assert load("file", "--key-column", "none")[0] == BY_ROW
    assert "with --names" in refusal("file", "--keys", "text")
    assert load("file", "--keys", "text", "--names", "names")[0] == BY_WORD
    assert contents(kv.load_file("emb", "file", names="names")) == BY_WORD


def test_whole_numbers_are_not_taken_for_a_matrix_without_keys():
    np.savetxt("file", [[7, *A], [9, *B]])
    assert load("file")[0] == BY_ID
    assert "with --names" in refusal("file", "--keys", "text")
    assert "line 2: the key" in refusal(write("7,0.5\n8.5,0.5\n9,0.5\n"))


@pytest.mark.parametrize("delimiter", [",", "\t", " "])
def test_a_data_frames_numbered_columns(delimiter):
    def save(text):
        return write(text.replace(",", delimiter))

    assert load(save("movieId,0,1\n7,0.5,-1.25\n9,2.5,0.125\n"))[0] == BY_ID
    save("name,0,1\ncat,0.5,-1.25\ndog,2.5,0.125\n")
    assert "give its first name to --key-column" in refusal("file", "--keys", "text")
    assert load("file", "--keys", "text", "--key-column", "name")[0] == BY_WORD
    if delimiter != " ":
        save(",movieId,title,year,0,1\n0,7,Heat,1995,0.5,-1.25\n1,9,Up,2009,2.5,0.125\n")
        assert load("file")[0] == BY_ID


def test_a_column_of_words_is_left_out_and_one_of_damaged_weights_is_not():
    rows, said = load(write("movieId,title,a,b\n7,Heat (1995),0.5,-1.25\n9,Up,2.5,0.125\n"))
    assert rows == BY_ID and 'leaving out column "title"' in said
    for bad in ("(1.25)", "NA", "nan", "\u22121.25"):
        assert "line 2" in refusal(write(f"id,a,b\n7,0.5,{bad}\n9,2.5,{bad}\n"))


@pytest.mark.parametrize(
    "columns",
    [
        {
            "title": ["Heat", "Up"],
            "plot": ["A crew of thieves plans one last job", "A house flies"],
        },
        {"title": ["盗火线", "飞屋环游记"]},
        {"year": [1995, 2009]},
        {"year": [1995.0, 2009.0]},
    ],
)
def test_columns_that_describe_a_row_are_left_out(kv, columns):
    table = pa.table({"film": [7, 9], **columns, "e0": MATRIX[:, 0], "e1": MATRIX[:, 1]})
    with open("file", "w", newline="") as file:
        csv.writer(file).writerows([table.column_names, *map(dict.values, table.to_pylist())])
    pq.write_table(table, "t.parquet")
    assert load("file")[0] == BY_ID == contents(kv.load_file("emb", "t.parquet"))


@pytest.mark.parametrize("shape", ["tensor([%s, %s])", "[np.float32(%s), np.float32(%s)]"])
def test_unreadable_vectors_are_not_left_out_as_words(shape):
    write("id,v,score\n" + "".join(f'{k},"{shape % tuple(v)}",0.5\n' for k, v in BY_ID.items()))
    assert "is not a number" in refusal("file")


@pytest.mark.parametrize("vectors", [[str(A), str(B)], [{"values": A}, {"values": B}], [[1], [2]]])
def test_unreadable_vectors_in_parquet_are_not_left_out(kv, vectors):
    pq.write_table(pa.table({"id": [7, 9], "v": vectors, "score": [0.5, 1.5]}), "file")
    with pytest.raises(skv.ArgumentError, match="needs one list of floats"):
        kv.load_file("emb", "file")


def test_a_column_of_categories_is_not_taken_for_text_keys():
    for header, rows, advice in [
        (",kind", ["cat,pet", "dog,pet"], "--key-column 0"),
        ("kind,name", ["pet,cat", "pet,dog"], '--key-column "name"'),
        ("name,kind_id", ["cat,1", "dog,1"], '--key-column "name"'),
    ]:
        write(f"{header},a,b\n{rows[0]},0.5,-1.25\n{rows[1]},2.5,0.125\n")
        assert follow("file", advice, "--keys", "text") == BY_WORD


def test_a_data_frames_index_without_a_header():
    rows = "".join(f"{i},{7 * i},0.5\n" for i in range(20))
    assert follow(write(rows), "--key-column 0") == {i: [7 * i, 0.5] for i in range(20)}
    assert load(write(",film,a\n" + rows))[0] == {7 * i: [0.5] for i in range(20)}


@pytest.mark.parametrize(
    ("name", "ids", "expected"),
    [
        ("movieId", range(1, 3001), range(1, 3001)),
        (None, range(7, 6007, 2), range(7, 6007, 2)),
        (None, range(3000), range(3000)),
        (None, range(5, 10), range(3000)),  # Left over from before the rows changed.
    ],
)
def test_an_index_that_pandas_keeps_in_parquets_metadata(kv, name, ids, expected):
    index = {"kind": "range", "name": name, "start": ids.start, "stop": ids.stop, "step": ids.step}
    metadata = {"pandas": json.dumps({"index_columns": [index]})}
    pq.write_table(pa.table({"0": np.arange(3000) + 0.5}, metadata=metadata), "file")
    rows = contents(kv.load_file("emb", "file"))
    assert rows == {key: [i + 0.5] for i, key in enumerate(expected)}


def test_keys_that_torch_saved_as_a_list(kv):
    torch.save({"item_ids": [7, 9], "vectors": torch.tensor(MATRIX)}, "m.pt")
    assert contents(kv.load_file("emb", "m.pt")) == BY_ID
    torch.save({"words": ["cat", "dog"], "vectors": torch.tensor(MATRIX)}, "m.pt")
    assert contents(kv.load_file("emb", "m.pt", keys="text")) == BY_WORD


def test_names_must_fit_the_rows():
    np.save("t.npy", MATRIX)
    assert "with --names" in refusal("t.npy", "--keys", "text")
    rows, said = load("t.npy", "--names", "names")
    assert rows == BY_WORD and 'names from names (first line: "cat")' in said
    assert load("t.npy", "--names", write("\ufeffcat \r\n \r\ndog"))[0] == BY_WORD
    assert load("t.npy", "--names", write("7\n9.0\n"), "--keys", "id")[0] == BY_ID
    for text, phrase in [
        ("cat\n", "2 rows, and file has 1 names"),
        ("word\ncat\ndog\n", "2 rows, and file has 3 names"),
        ("cat\t-3.5\ndog\t-4\n", "several columns"),
    ]:
        assert phrase in refusal("t.npy", "--names", write(text))
    assert "a key of its own" in refusal(write("7,0.5\n9,1.5\n"), "--names", "names")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(save):
    ids = np.int64([7, 9])
    save("t", key=ids, value=MATRIX)
    rows, said = load("t.npz")
    assert rows == BY_ID and 'npz, keys from "key", weights from "value", dim 2' in said
    save("t", MATRIX)
    assert load("t.npz")[0] == BY_ROW
    save("t", ids, MATRIX)
    assert follow("t.npz", '--key-column "arr_0"') == BY_ID
    assert follow("t.npz", "--key-column none") == BY_ROW
    save("t", ids=ids, users=MATRIX, items=np.ones((1, 5)))
    assert follow("t.npz", '--source "users"') == BY_ID
    for words in (np.array(["猫", "dog"]), np.array(["猫".encode(), b"dog"])):
        save("t", words=words, vectors=MATRIX)
        assert follow("t.npz", "--keys text") == by_text({"猫": A, "dog": B})
    save("t", words=np.array(["a", "b"], object), vectors=MATRIX)
    assert "astype(str)" in refusal("t.npz", "--keys", "text")
    save("t", item_ids=np.float64(ids), value=MATRIX)
    assert "keys must be integers" in refusal("t.npz")
    save("t", key=np.arange(3), value=MATRIX)
    assert "has 2 rows" in refusal("t.npz")


def test_a_damaged_or_foreign_archive(tmp_path):
    np.savez("t", value=np.full((50_000, 2), 0.5, np.float32))
    whole = (tmp_path / "t.npz").read_bytes()
    (tmp_path / "t.npz").write_bytes(whole[:300_000] + b"\1" + whole[300_001:])
    assert "CRC" in refusal("t.npz")
    (tmp_path / "t.npz").write_bytes(whole[:300_000])
    assert "not a complete zip archive" in refusal("t.npz")
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.write("names")
    assert "unpack it first" in refusal("t.zip")


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    ("delimiter", "shape"),
    [
        *((",", shape) for shape in ['"[%s, %s]"', "[%s %s]", "{%s,%s}", "[%s, %s]", "%s %s"]),
        *((",", shape) for shape in ['"{%s,%s}"', '"[ %s\n  %s ]"', '"(%s, %s)"']),
        *(("\t", shape) for shape in ["%s %s", "%s,%s", "[%s, %s]", '"[%s %s]"']),
    ],
)
def test_a_vector_in_one_field(kv, delimiter, shape, header):
    for rows, keys, expected in [
        (BY_ID, "id", BY_ID),
        ({"item 1": A, "item 2": B}, "text", by_text({"item 1": A, "item 2": B})),
    ]:
        lines = [f"{key}{delimiter}{shape % tuple(row)}\n" for key, row in rows.items()]
        write(f"item{delimiter}embedding\n" * header + "".join(lines))
        assert contents(kv.load_file("emb", "file", keys=keys)) == expected


def test_vectors_as_pandas_writes_them():
    rows = np.random.default_rng(0).integers(-99, 99, (30, 768)) / 8
    with open("file", "w", newline="") as file:
        csv.writer(file).writerow(["", "id", "embedding", "text"])
        csv.writer(file).writerows([i, 5 * i, row, "a, b" * (i % 2)] for i, row in enumerate(rows))
    loaded, said = load("file")
    assert loaded == {5 * i: row.tolist() for i, row in enumerate(rows)}
    assert 'vectors from column "embedding", leaving out columns 0, "text"' in said
    assert load(write("7\t1,2,3\n9\t4,5.5,6\n"))[0] == {7: [1, 2, 3], 9: [4, 5.5, 6]}
    assert 'printed "..."' in refusal(write(f'7,"{np.ones(2000)}"\n'))
    assert "line 2: it has 1 values, and 2" in refusal(write("7,[1 2]\n9,[1]\n"))


def test_of_a_repeated_token_the_first_is_kept(kv, caplog):
    filler = {f"t{i}": [i + 0.5, 1] for i in range(250_000)}
    lines = [f"{token} {row[0]} 1\n" for token, row in filler.items()]
    write("".join(["cat 0.5 -1.25\n", *lines, "cat 9.5 9\n", "t3 9.5 9\n", "dog 2.5 0.125\n"]))
    rows, said = load("file", "--keys", "text")
    assert rows == BY_WORD | by_text(filler) and "left out 2 repeated keys" in said
    with caplog.at_level(logging.INFO, "sparsekv"):
        assert len(kv.load_file("emb", "file", keys="text")) == len(rows)
    assert "as GloVe text with no header" in caplog.text and "2 repeated keys" in caplog.text


def test_a_word2vec_header_settles_the_width():
    names = ["Route 66", "cat", "USB 3.1", "New York"]
    write("4 3\n" + "".join(f"{name} {i}.5 1 2\n" for i, name in enumerate(names)))
    expected = by_text({name: [i + 0.5, 1, 2] for i, name in enumerate(names)})
    assert follow("file", "--keys text") == expected
    assert "line 3: it has 3 values" in refusal(write("2 2\na 1 2\nb 0.1 1 2\n"), "--keys", "text")
    assert (
        follow(write("7 0.5 -1.25\n9 2.5 0.125\n"), "--format glove", "--format=word2vec") == BY_ID
    )


def test_a_models_tensors(kv):
    model = {"wte.weight": MATRIX, "wte.bias": np.ones(2, np.float32), "at": np.arange(9)[None]}
    safetensors.numpy.save_file(model, "model", {"format": "pt"})
    rows, said = load("model")
    assert rows == BY_ROW and 'no keys, weights from "wte.weight"' in said
    model["head.weight"] = np.ones((1, 2), np.float32)
    safetensors.numpy.save_file(model, "model")
    assert follow("model", '--source "wte.weight"', "--names", "names") == BY_WORD
    assert 'no array "wte"; choose from "wte.weight"' in refusal("model", "--source", "wte")

    state = {name: torch.tensor(array).bfloat16() for name, array in model.items() if name != "at"}
    torch.save(state, "m.pt", _use_new_zipfile_serialization=False)
    assert "needs the Python package" in refusal("m.pt")
    torch.save({"epoch": 3, "model": state}, "m.pt")
    assert "needs the Python package; see Store.load_file" in refusal("m.pt")
    with pytest.raises(skv.ArgumentError, match=re.escape('source="model.wte.weight"')):
        kv.load_file("emb", "m.pt")
    emb = kv.load_file("emb", "m.pt", source="model.wte.weight", names="names")
    assert contents(emb) == BY_WORD
    torch.save(torch.nn.Parameter(torch.tensor(MATRIX)), "m.pt")
    assert contents(kv.load_file("emb", "m.pt")) == BY_ROW
    torch.save({"emb.keys": torch.tensor([7, 9]), "emb.rows": torch.tensor(MATRIX)}, "m.pt")
    assert contents(kv.load_file("emb", "m.pt")) == BY_ID
    torch.save(torch.nn.Embedding(2, 2), "m.pt")
    with pytest.raises(skv.ArgumentError, match="could run code"):
        kv.load_file("emb", "m.pt")


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"item_id": [7, 9], "title": ["a", "b"], "features": [A, B]}, {}, BY_ID),
        ({"e0": MATRIX[:, 0], "e1": MATRIX[:, 1], "movieId": [7.0, 9.0]}, {}, BY_ID),
        ({"film": ["7", "9.0"], "v": [A, B]}, {}, BY_ID),
        ({"v": [A, B], "__index_level_0__": [7, 9]}, {}, BY_ID),
        ({"v": [A, B]}, {}, BY_ROW),
        ({"v": [A, B]}, {"names": "names"}, BY_WORD),
        ({"name": ["cat", "dog", "cat"], "v": [A, B, B]}, {"keys": "text"}, BY_WORD),
        ({"a_id": [1, 1], "b_id": [7, 9], "v": [A, B]}, {"key_column": "b_id"}, BY_ID),
        ({"id": [7, 9], "u": [B, A], "v": [A, B]}, {"source": "v"}, BY_ID),
    ],
)
def test_parquet_follows_the_same_rules(kv, columns, options, expected):
    pq.write_table(pa.table(columns), "file")
    assert contents(kv.load_file("emb", "file", **options)) == expected


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_folder_of_spark_parts(kv, tmp_path, kind):
    (folder := tmp_path / "out").mkdir()
    for number, keys in enumerate([[], [7], [9]]):
        part = folder / f"part-0000{number}-5f3a-c000.{kind}"
        if kind == "csv":
            part.write_text("id,v\n" + "".join(f'{key},"{BY_ID[key]}"\n' for key in keys))
        else:
            vectors = pa.array([BY_ID[key] for key in keys], pa.list_(pa.float32()))
            pq.write_table(pa.table({"id": pa.array(keys, pa.int32()), "v": vectors}), part)
        (folder / f".{part.name}.crc").write_bytes(b"crc\0")
    assert "no file _SUCCESS" in refusal(folder)
    (folder / "_SUCCESS").touch()
    assert contents(kv.load_file("emb", folder)) == BY_ID
    if kind == "parquet":
        assert "needs the Python package" in refusal(folder)
        return
    (folder / "part-00003.csv").touch()
    assert load(folder)[0] == BY_ID
    (folder / "part-00003.csv").write_text("id,v\n7,[1 2]\n")
    assert re.search("00003.csv, line 2: its key is repeated from .*00001.*line 2", refusal(folder))
    (folder / "part-00003.csv").write_text("id,v\n8,[1 2 3]\n")
    assert "with dim 3; the parts before it" in refusal(folder)


def test_get_takes_any_token_after_two_dashes():
    load(write("cat 0.5\n-- 1.5\n-x 2.5\n++ 3.5\n"), "--keys", "text")
    expected = "cat\t0.5\n--\t1.5\n-x\t2.5\n++\t3.5\n"
    for words in (
        ["save", "emb", "--keys", "text", "--", "cat"],
        ["save", "emb", "cat", "--keys", "text", "--"],
        ["--keys", "text", "--", "save", "emb", "cat"],
    ):
        assert cli("get", *words, "--", "-x", "++").stdout == expected
    assert "VARIABLE" in cli("get", "save", status=2).stderr


NAMES = [
    "a",
    '"a',
    '"a"',
    "a,b",
    "猫",
    "[1]",
    "[CLS]",
    "New York",
    "--",
    "=",
    "=A1",
    "'=A1",
    "#",
    "12",
]


@pytest.mark.parametrize(
    "name", ["t.csv", "t.tsv", "t.vec", "glove.txt", "t.npy", "t.safetensors", "t.parquet"]
)
def test_text_keys_survive_a_round_trip(kv, name):
    np.save("rows.npy", np.random.default_rng(0).normal(size=(len(NAMES), 3)).astype(np.float32))
    emb = kv.load_file("emb", "rows.npy", names=write("\n".join(NAMES), "names"))
    assert emb.dump(name, names="names") == len(NAMES)
    arrays = name in ("t.npy", "t.safetensors")
    copy = kv.load_file("copy", name, **{"names": "names"} if arrays else {"keys": "text"})
    assert contents(copy) == contents(emb)
    if name == "t.npy":
        assert np.load(name).tobytes() == np.load("rows.npy").tobytes()
    if name == "t.csv":
        with open(name, newline="") as file:
            written = [row[0] for row in csv.reader(file)][1:]
        # A spreadsheet would run =A1.
        assert written == [f"'{name}" if "=A1" in name else name for name in NAMES]
    with pytest.raises(skv.ArgumentError, match="have no name"):
        emb.dump(name, names=write("a\na\n"))


def test_names_go_to_servers_and_back(client):
    names = [f"w{i}" for i in range(70_000)]
    np.save("rows.npy", rows := np.arange(2 * len(names), dtype=np.float32).reshape(-1, 2))
    emb = client.load_file("emb", "rows.npy", names=write("\n".join(names)))
    emb.dump("out.npy", names="file")
    assert np.load("out.npy").tobytes() == rows.tobytes()


def test_a_dump_with_names_says_what_does_not_fit():
    load(write("cat,0.5\nRoute 66,1.5\n"), "--keys", "text")
    dump = ["dump", "save", "emb", "-", "--names", write("Route 66\nemu\ncat\n", "names")]
    assert "use --format csv" in cli(*dump, "--format", "glove", status=1).stderr
    done = cli(*dump, "--format", "csv")
    assert done.stdout == "key,w0\nRoute 66,1.5\ncat,0.5\n" and "1 of the names" in done.stderr
    assert '"emu" has no row' in cli(*dump, "--format", "safetensors", status=1).stderr
    assert "has the names" in cli(*dump[:3], "names", *dump[4:], "--format=csv", status=1).stderr


def test_a_flag_that_does_not_apply_is_an_error():
    np.save("t.npy", MATRIX)
    load(write("7,0.5\n9,1.5\n", "t.csv"))
    cli("dump", "save", "emb", "t.bin")
    cli("dump", "save", "emb", "t.vec")
    cli("dump", "save", "emb", "t.safetensors")
    paddle = ROOT / "tests/fixtures/paddle/adagrad"
    for path, flags in {
        "t.npy": ["--key-column=id", "--source=x", "--keep-first", "--shards=2"],
        "t.csv": ["--source=1", "--shards=2"],
        "t.bin": ["--key-column=none", "--source=x"],
        "t.vec": ["--key-column=1", "--source=x"],
        "t.safetensors": ["--keys=text", "--names=names"],
        paddle: ["--keys=text", "--key-column=0", "--source=x", "--names=names"],
    }.items():
        for flag in flags:
            assert flag.split("=")[0] in refusal(path, flag)
    for flag in ["--keys=text", "--format=csv", "--names=names", "--dim=1", "--key-column=0"]:
        assert "is a save" in refusal("save", flag)
    assert "--shards" in cli("dump", "save", "emb", "t.csv", "--shards=4", status=1).stderr
