"""Training files as users hold them. Where an error gives advice, the test follows it."""

import csv
import json
import shlex

import numpy as np
import pytest

from support import cli, saved

COUNT = 6000
_random = np.random.default_rng(0)
USERS, ITEMS = _random.integers(1, 30, (2, COUNT)).tolist()
# Users and items, of which the higher numbers like and are liked.
CLICKS = [(user, item, int(user + item > 30)) for user, item in zip(USERS, ITEMS, strict=True)]
FEATURES = 2 * 29


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(lines, name="file"):
    with open(name, "w") as file:
        file.writelines(f"{line}\n" for line in lines)
    return name


def train(*arguments):
    done = cli("train", *arguments, "--json")
    return json.loads(done.stdout) | {"said": done.stderr}


def refusal(*arguments):
    return cli("train", *arguments, status=1).stderr


def follow(advice, *arguments):
    assert advice in refusal(*arguments)
    return train(*arguments, *shlex.split(advice))


def assert_learned(result, rows=FEATURES):
    assert (result["examples"], result["rows"]) == (COUNT, rows) and result["auc"] > 0.97


@pytest.mark.parametrize("delimiter", [",", "\t", " ", "::"])
def test_a_numbered_label_needs_no_header(delimiter):
    write(delimiter.join(map(str, [user, item, "x", click])) for user, item, click in CLICKS)
    assert "its number from 0" in refusal("file")
    result = train("file", "--label", 3, "--ignore", 2)
    assert_learned(result)
    assert 'no header; label: "3"; categories: "0", "1"; ignored: "2"' in result["said"]
    assert "there is no column" in refusal("file", "--label", 4000)


@pytest.mark.parametrize("header", ["user,item,click", "0,1,2", "Clicks, May\n\nuser,item,click"])
def test_a_numbered_label_may_have_a_header(header):
    write([header, *(f"{user},{item},{click}" for user, item, click in CLICKS)])
    assert_learned(train("file", "--label", 2))


def test_spaces_may_separate_named_columns():
    assert_learned(train(write(["user item label", *(" ".join(map(str, row)) for row in CLICKS)])))


@pytest.mark.parametrize("delimiter", ["::", "\t"])
def test_movielens_as_published(delimiter):
    write(delimiter.join(map(str, [*row[:2], 3 + 2 * row[2], 978300760])) for row in CLICKS)
    columns = ["--columns", "user,item,rating,time", "--ignore", "time"]
    assert "use --columns" in refusal("file")
    assert "say with --label" in refusal("file", *columns)
    assert "--positive-from" in refusal("file", *columns, "--label", "rating")
    assert_learned(train("file", *columns, "--label", "rating", "--positive-from", 4))
    assert_learned(train("file", "--label", 2, "--positive-from", 4, "--ignore", 3))
    assert "4 fields, and --columns names 2" in refusal("file", "--columns", "user,label")


def test_real_ratings_train_alike_in_each_published_form(movielens):
    flags = ["--label", "rating", "--positive-from", 4, "--ignore", "timestamp", "--epochs", 1]
    expected = train(movielens, *flags)["auc"]
    header, *lines = movielens.read_text().splitlines()
    for delimiter in ("::", "\t"):
        write(line.replace(",", delimiter) for line in lines)
        assert train("file", "--columns", header, *flags)["auc"] == expected > 0.75


def test_an_id_is_the_same_feature_however_it_is_written():
    write(["label,item", "1,12", "0,007", "0,-3"], "a")
    write(["Unnamed: 0,label,item", "0,1,12.0", "1,1,12.00", "2,0,7", "3,0,-3.0"], "b")
    assert train("a", "b")["rows"] == len(["12", "007", "7", "-3"])


def test_an_id_in_another_spelling_is_the_same_feature_or_an_error():
    write(["label,item", "1,12", f"0,{12:.18e}", "1,\uff11\uff12", "0,12e3", "1,1.5e+00"])
    write(["label,item", "1,07", "0,\uff10\uff17"], "zeros")
    assert train("file", "zeros")["rows"] == len(["12", "12e3", "1.5e+00", "07"])
    write(["label,item,size", "1,12,5", "0,13,1.2E+01"])
    assert 'line 3: "1.2E+01" in column "size"' in refusal("file")
    assert "--numeric" in refusal("file")
    assert train("file", "--numeric", "size")["examples"] == 2


def test_a_cell_may_list_categories():
    genres = [_random.permutation(30)[:4].tolist() for _ in range(COUNT)]
    write(["genres,label", *(f"{'|'.join(map(str, own))},{min(own) < 4:d}" for own in genres)])
    assert_learned(train("file"), rows=30)


def test_quotes_in_a_tsv_are_letters():
    lines = [f"{user}\t{item}\t{click}" for user, item, click in CLICKS]
    lines[999], lines[1249], lines[2000] = '"the\t1\t0', 'end"\t1\t0', '"a\tb"\t0'
    assert_learned(train(write(["user\titem\tlabel", *lines])), rows=FEATURES + 4)
    assert train(write(["label\ttext", '1\t"two', 'lines"', '0\t"a', "1\tb"]))["examples"] == 3


@pytest.mark.parametrize("period", [2, 5, 10])
def test_the_hold_out_is_not_in_step_with_the_data(period):
    write(["label,item", *(f"{i % period == 0:d},{i % period}" for i in range(COUNT))])
    result = train("file", "--dump-fields", "out.csv")
    assert (result["held_out"], result["auc"]) == (COUNT // 10, 1)
    with open("out.csv", newline="") as file:
        labels = [int(row["label"]) for row in csv.DictReader(file) if row["held_out"] == "1"]
    assert len(labels) == COUNT // 10 and np.mean(labels) == pytest.approx(1 / period, rel=0.3)


@pytest.mark.parametrize(
    ("shape", "format", "said"),
    [
        ("{sign:+} qid:4 {user}:1 {id}:0.5 99:0 # why", "libsvm", "libsvm (INDEX:VALUE)"),
        ("{click} 0:{user}:1 1:{item}:1", "libffm", "libffm"),
        ("show:1 click:{click} 1:{user} 2:{id}", "slots", 'slots (SLOT:ID); label: "click"'),
        ("ab12 label:{click} user:u{user} item:{item}", "slots", 'label: "label"'),
        ("{click} user:{user} item:{id}", "slots", "label: the first word"),
    ],
)
def test_lines_of_pairs(shape, format, said):
    write(
        shape.format(user=user, item=item, id=item + 1000, click=click, sign=2 * click - 1)
        for user, item, click in CLICKS
    )
    for flags in ([], ["--format", format]):
        assert_learned(result := train("file", *flags))
        assert said in result["said"]


def test_pairs_that_may_be_ids_or_values():
    write(f"{click} 1:{user + 500} 2:{item + 900}" for user, item, click in CLICKS)
    assert_learned(follow("--format slots", "file"))
    assert follow("--format libsvm", "file")["rows"] == 2
    write(f"y:{click} 1:{user} 2:{item + 900}" for user, item, click in CLICKS)
    assert 'say with --label which is the label, of "1", "2", "y"' in refusal("file")
    assert_learned(train("file", "--label", "y"))


def test_libsvms_values_count():
    values = _random.normal(size=(COUNT, 2))
    assert_learned(train(write(f"{a > b:d} 1:{a} 2:{b}" for a, b in values)), rows=2)
    assert_learned(large := train(write(f"{a > 0:d} 1:{a * 1e6} 2:{b}" for a, b in values)), rows=2)
    assert "counts as 1 + ln v" in large["said"]
    # One step of plain SGD moves each weight in proportion to its value.
    rule = ["--model", "lr", "--optimizer", "sgd,lr=100", "--epochs", 1, "--save", "save"]
    train(write(["1 1:1 2:0.5 3:-0.25"]), *rule)
    rows = saved("save", "features")
    assert [rows[i][0] / rows[1][0] for i in (2, 3)] == pytest.approx([0.5, -0.25], abs=0.001)


@pytest.mark.parametrize("scale", [0.01, 1, 1e6])
def test_a_column_may_be_a_number(scale):
    ages = _random.uniform(18, 80, COUNT)
    write(["age,label", *(f"{age * scale},{30 < age < 55:d}" for age in ages)])
    assert train("file")["auc"] < 0.6
    result = train("file", "--numeric", "age")
    assert result["auc"] > 0.97 and result["rows"] < 10 and 'numbers: "age"' in result["said"]


def test_slots_may_be_numbers():
    values = _random.random((COUNT, 2))
    result = train(write(f"click:{a > 0.5:d} dense:{a} dense:{b} 1:7" for a, b in values))
    assert result["auc"] > 0.97 and 'numbers: "dense"' in result["said"]
    write(f"click:{a > 0.5:d} n:{a if i > 300 else round(a)}" for i, a in enumerate(values[:, 0]))
    assert follow('--numeric "n"', "file")["auc"] > 0.97
    write(f"1 {a > 0.5:d} 2 {a} {b} 1 7" for a, b in values)
    assert "use --numeric or --ignore" in refusal("file")
    assert train("file", "--numeric", 1)["auc"] > 0.97 and train("file", "--ignore", 1)["rows"] == 1


@pytest.mark.parametrize("order", ["1.23457E+17", "-1.2345678901234568e+17"])
def test_a_rounded_column_can_be_ignored(order):
    write(["order,user,item,label", *(f"{order},{u},{i},{click}" for u, i, click in CLICKS)])
    assert "--ignore it" in refusal("file")
    assert_learned(train("file", "--ignore", "order"))


def test_a_flag_that_does_not_apply_is_an_error():
    write(["label,a", "1,x"], "csv")
    write(["1 3:0.5"], "svm")
    for arguments, phrase in [
        (["svm", "--format=libsvm", "--columns=a,b"], "--columns applies only"),
        (["csv", "--format=csv", "--slots=csv"], "--slots applies only"),
        (["svm", "--label=y"], "--label does not apply"),
        (["svm", "--numeric=3"], "--numeric does not apply"),
        (["svm", "--ignore=user"], 'no feature "user"'),
        (["csv", "--numeric=b"], 'no column "b"'),
        (["csv", "--numeric=a"], 'line 2: "x" in column "a" is not a number'),
    ]:
        assert phrase in refusal(*arguments)


def test_a_long_file_shows_progress_in_a_log():
    said = train(write(["label,a", *["1,x", "0,y"] * 300_000]), "--epochs", 1)["said"]
    assert "checking: 4" in said and "epoch 1/1: 4" in said and "\r" not in said
