"""inspect, get and diff."""

import json

import numpy as np
import pytest

import sparsekv as skv
from support import PLAIN_SGD, cli, tree


def fill(store):
    emb = store.create_sparse("emb", 2, expiry=skv.Idle(9), **PLAIN_SGD)
    emb.shrink(now=0)  # Sets the clock, so that the next `now` ages the rows.
    emb.assign(range(100), [[3, 4]] * 100)
    emb.shrink(now=3)
    emb.push([-5, 2**63], [[-6, -8], [0.1, 0]])
    store.create_dense("w", [[1, 2], [3, 4]])
    return emb


@pytest.fixture(params=["save", "data", "servers"])
def location(request, tmp_path):
    if request.param == "servers":
        fill(request.getfixturevalue("client"))
        yield "grpc://" + request.getfixturevalue("servers").addresses
        return
    with skv.LargeScaleKV(tmp_path / "data") as store:
        fill(store)
        store.save_all(tmp_path / "save")
    before = tree(tmp_path / request.param)
    yield tmp_path / request.param
    assert tree(tmp_path / request.param) == before


def test_inspect_shows_norms_and_ages(location):
    emb, w = json.loads(cli("inspect", location, "--json").stdout)["variables"]
    assert (emb["rows"], emb["row_bytes"], emb["clock"], "norms" in w) == (102, 16, 3, False)
    assert [each["rows"] for each in emb["norms"]] == [1, 0, 0, 100, 0, 0, 0, 1]
    assert [each["rows"] for each in emb["ages"]] == [2, 0, 0, 100]
    assert "#" * 30 + " 100\n" in cli("inspect", location).stdout


def test_inspect_samples_a_large_table(kv, tmp_path):
    kv.create_sparse("emb", 1).assign(range(400_000), np.arange(400_000))
    kv.save_all(tmp_path)
    [emb] = json.loads(cli("inspect", tmp_path, "--json").stdout)["variables"]
    assert emb["rows_sampled"] == pytest.approx(100_000, rel=0.02)
    assert [each["rows"] for each in emb["norms"]] == pytest.approx([12_500] * 8, rel=0.05)


def test_get(location):
    result = cli("get", location, "emb", -5, 777, 2**63, "--columns", "weights,age", status=1)
    assert result.stdout == f"-5\t6.0\t8.0\t0\n{2**63}\t-0.1\t0.0\t0\n"
    assert '"777" has no row' in result.stderr
    assert cli("get", location, "emb", *range(20)).stdout.count("\t3.0\t4.0\n") == 20
    assert cli("get", location, "w").stdout == "1.0\t2.0\n3.0\t4.0\n"
    assert "--keys text" in cli("get", location, "emb", "cat", status=1).stderr
    assert '"emb", "w"' in cli("get", location, "nope", 1, status=1).stderr
    cli("get", location, "emb", 1, "--nope", status=2)


def test_diff(kv, location, tmp_path):
    def diff(*flags, status):
        kv.save_all(tmp_path / "other")
        return cli("diff", location, tmp_path / "other", *flags, status=status).stdout

    emb = fill(kv)
    assert "emb: 102 rows are the same" in diff(status=0)
    emb.assign([7], {"age": [[1]]})
    assert "key 7 has 3 and 1 in age[0]" in diff(status=1)
    diff("--weights-only", status=0)
    emb.assign([7], {"weights": [[3, 4.001]], "age": [[3]]})
    assert "key 7 has 4.0 and 4.001 in weights[1]" in diff("--tolerance", 1e-4, status=1)
    diff("--tolerance", 1e-2, status=0)
    emb.erase([8])
    emb.assign([1000], [[1, 1]])
    kv.drop("w")
    report = diff("--tolerance", 1, status=1)
    assert f"key 8 is only in {location}" in report and f"w: it is only in {location}" in report
    assert f"key 1000 is only in {tmp_path / 'other'}" in report
