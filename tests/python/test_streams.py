"""Admission, expiry, the click-through accessor and half precision."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import sparsekv as skv
import sparsekv.torch as skt
from support import COMMAND, PLAIN_SGD, contents, fill_beyond_memory, run


def column(variable, name, keys):
    return variable.pull(keys, columns=[name])[name].ravel().tolist()


def test_a_key_waits_until_it_has_been_pushed_often_enough(store):
    emb = store.create_sparse("emb", 2, optimizer=skv.SGD(1), admission=skv.MinCount(3))
    first = emb.pull([1, 2, 3])
    emb.push([1, 1, 2], np.ones((3, 2)))
    assert (len(emb), store.stats().variables["emb"].waiting_keys, contents(emb)) == (0, 2, {})
    assert_array_equal(emb.pull([1, 2, 3]), first)
    assert not emb.pull([1], missing="zeros").any() and 1 not in emb
    emb.push([1, 2, 3], np.ones((3, 2)), count=[1, 1, 5])
    assert_array_equal(emb.pull([1, 2, 3]), first - np.float32([[1], [0], [1]]))
    assert column(emb, "count", [1, 3]) == [3, 5]
    emb.configure(admission=None)
    assert (len(emb), store.stats().variables["emb"].waiting_keys) == (2, 0)


def test_admission_by_chance_depends_on_seed_key_and_step_alone(kv, client):
    keys = np.arange(20_000)
    admitted = []
    for store, seed in [(kv, 1), (client, 1), (kv, 2)]:
        emb = store.create_sparse("emb", 1, seed=seed, admission=skv.Probability(0.25))
        emb.push(keys, np.ones(keys.size))
        assert len(emb) == pytest.approx(5000, abs=250)
        emb.push(keys[::-1], np.ones(keys.size))
        assert len(emb) == pytest.approx(8750, abs=300)
        admitted.append(set(contents(emb)))
        store.drop("emb")
    assert admitted[0] == admitted[1] != admitted[2]


def test_shrink_drops_idle_rows_and_waiting_keys_also_from_disk(store):
    emb = store.create_sparse("emb", 2, admission=skv.MinCount(2), expiry=skv.Idle(2), **PLAIN_SGD)
    emb.shrink(now=20_000)
    emb.push([1, 1, 2, 2, 3], np.ones((5, 2)))
    assert emb.shrink() == 0
    emb.push([2], np.ones((1, 2)))
    emb.pull([1])
    assert column(emb, "age", [1, 2]) == [1, 0]
    fill_beyond_memory(store)
    assert [emb.shrink(now=20_002), emb.shrink(now=20_002), emb.shrink(now=5)] == [1, 0, 0]
    stats = store.stats().variables["emb"]
    assert (list(contents(emb)), stats.waiting_keys, stats.clock) == ([2], 0, 20_002)


def test_shrink_by_norm(store):
    emb = store.create_sparse("emb", 2)
    emb.assign([1, 2], [[3, 4], [3, 3.9]])
    assert emb.shrink(min_norm=5) == 1
    assert list(contents(emb)) == [1]


def test_a_click_through_row_through_its_life(store):
    accessor = skv.ClickThrough(
        embedx_threshold=2, show_click_decay_rate=0.5, embed_optimizer=skv.PaddleAdagrad()
    )
    emb = store.create_sparse(
        "emb", 3, optimizer=skv.SGD(1), initializer=skv.Constant(7), accessor=accessor
    )
    assert emb.spec.accessor == accessor
    assert not emb.pull([42]).any()
    emb.push([42], [[0.4, 1, 1]], show=2, click=1)
    assert_allclose(emb.pull([42]), [[-0.01, 0, 0]])
    assert_allclose(column(emb, "embed_g2sum", [42]), [0.04], 1e-6)
    emb.push([42], [[0, 1, 1]], click=1)
    assert_allclose(emb.pull([42]), [[-0.01, 7, 7]])
    emb.push([42], [[0, 1, 2]])
    assert_allclose(emb.pull([42]), [[-0.01, 6, 5]])
    assert [column(emb, name, [42]) for name in ("show", "click", "extended")] == [[4], [2], [1]]
    assert (emb.shrink(now=1), emb.shrink(now=1), column(emb, "show", [42])) == (0, 0, [2])
    assert emb.shrink() == 1


def test_counts_stay_exact_beyond_float32(store):
    emb = store.create_sparse("emb", 2, accessor=skv.ClickThrough(), admission=skv.MinCount(1))
    emb.push([1], [[0, 0]], count=2**40, click=2**24)
    emb.push([1], [[0, 0]], click=1)
    counts = [column(emb, name, [1]) for name in ("count", "show", "click")]
    assert counts == [[2**40 + 1], [2**40 + 1], [2**24 + 1]]


@pytest.mark.parametrize("mode", ["sync", "async", "half_async", "geo"])
def test_a_communicator_keeps_counts_through_its_merging(client, mode):
    with skv.Communicator(client, mode=mode, rank=0, world_size=1) as comm:
        counted = comm.create_sparse("counted", 1, admission=skv.MinCount(4), **PLAIN_SGD)
        clicked = comm.create_sparse("clicked", 2, accessor=skv.ClickThrough())
        half = comm.create_sparse("half", 1, dtype="float16", expiry=skv.Idle(5), **PLAIN_SGD)
        for click in (None, [1, 0, 1]):
            counted.push([1, 1, 2], np.ones(3))
            clicked.push([1, 1, 2], np.ones((3, 2)), click=click)
            half.push([1], [0.25])
        comm.step()
        assert half.shrink() == 0
    assert client["counted"].contains([1, 2]).tolist() == [True, False]
    assert column(client["clicked"], "show", [1, 2]) == [4, 2]
    assert column(client["clicked"], "click", [1, 2]) == [1, 1]
    assert (contents(client["half"]), column(client["half"], "age", [1])) == ({1: [-0.5]}, [1])


def test_the_modules_carry_counts_shows_and_clicks(store):
    emb = store.create_sparse("emb", 2, accessor=skv.ClickThrough(), admission=skv.MinCount(1))
    plain = store.create_sparse("plain", 2)
    one = skt.Embedding(emb, padding_idx=0)
    bag = skt.EmbeddingBag(emb, padding_idx=0)
    many = skt.EmbeddingBagCollection({"a": emb, "b": plain})
    optimizer = skt.SparseOptimizer([one, bag, many])
    keys, labels = torch.tensor([[1, 2], [1, 0]]), torch.tensor([0.0, 1.0])
    one(keys, click=labels).sum().backward()
    bag(keys, click=labels[:, None], show=2).sum().backward()
    sum(many({"a": keys[:, :1], "b": keys}, click=labels).values()).sum().backward()
    one(keys).sum().backward()
    torch.nn.utils.clip_grad_norm_(optimizer.parameters(), 1.0)
    optimizer.step()
    counts = [column(emb, name, [0, 1, 2]) for name in ("count", "show", "click")]
    assert counts == [[0, 8, 3], [0, 10, 4], [0, 3, 0]]
    with pytest.raises(skv.ArgumentError, match="click-through"):
        skt.Embedding(plain)(keys, click=labels)
    with pytest.raises(skv.ArgumentError, match="zero or more"):
        one(keys, click=-labels)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_tiny_updates_add_up_in_half_precision(kv, dtype):
    emb = kv.create_sparse(
        "emb", 64, dtype=dtype, optimizer=skv.SGD(1), initializer=skv.Constant(1)
    )
    tiny = torch.finfo(getattr(torch, dtype)).eps / 100
    keys, grads = np.arange(64), np.full((64, 64), -tiny, np.float32)
    for _ in range(10_000):
        emb.push(keys, grads)
    moved = (emb.pull(keys).mean(dtype=np.float64) - 1) / (10_000 * tiny)
    print(f"{dtype}: the weights moved by {moved:.4f} of the updates' sum")
    assert moved == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_on_the_wire(servers, client, dtype):
    def rounded(values):
        return torch.tensor(values).to(getattr(torch, dtype)).float().numpy()

    keys = np.arange(100_001)
    values = np.random.default_rng(0).normal(size=(keys.size, 17)).astype(np.float32)
    with skv.connect(servers.addresses, wire_dtype=dtype) as narrow:
        emb = narrow.create_sparse("emb", 17, admission=skv.MinCount(1), **PLAIN_SGD)
        narrow.create_dense("w", values[0], optimizer=skv.SGD(1))
        narrow.push({"emb": (keys, values), "w": values[0] / 2})
        assert_array_equal(client["emb"].pull(keys), -rounded(values))
        emb.assign(keys, values)
        assert_array_equal(client["emb"].pull(keys), values)
        pulled = narrow.pull({"emb": keys, "w": None})
        assert_array_equal(pulled["emb"], rounded(values))
        assert_array_equal(pulled["w"], values[0] / 2)
        if dtype == "float16":
            with pytest.raises(skv.ArgumentError, match="bfloat16"):
                emb.push([1], np.full((1, 17), 1e5))


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda kv: kv["emb"].push([1], [[0]], show=1), "click-through"),
        (lambda kv: kv["emb"].push([1], [[0]], count=-1), "count"),
        (lambda kv: kv["emb"].push([1], [[0]], count=[1, 2]), "shape"),
        (lambda kv: kv["emb"].assign([1], [[1e5]]), "65504"),
        (lambda kv: kv["emb"].shrink(now=-1), "now"),
        (lambda kv: kv["emb"].shrink(min_norm=np.nan), "min_norm"),
        (lambda kv: kv["emb"].configure(optimizer=skv.Summary()), "dense"),
        (lambda kv: kv["emb"].configure(expiry=skv.MinCount(2)), "Idle"),
        (lambda kv: kv.create_sparse("x", 1, dtype="int4"), "bfloat16"),
        (lambda kv: kv.create_sparse("x", 1, admission=skv.MinCount(0.5)), "integer"),
        (lambda kv: kv.create_sparse("x", 1, admission=skv.Probability(2)), "one or less"),
        (lambda kv: kv.create_sparse("x", 1, accessor=skv.ClickThrough()), "dim of 2"),
        (lambda kv: kv.create_sparse("x", 1, optimizer=skv.SGD(weight_bounds=(1, 0))), "low"),
        (lambda kv: kv.save_all("nowhere", min_score=1), "weights_only"),
    ],
)
def test_bad_input_changes_nothing(store, call, phrase):
    store.create_sparse("emb", 1, dtype="float16")
    before = store.stats().variables
    with pytest.raises(skv.ArgumentError, match=phrase):
        call(store)
    assert store.stats().variables == before


def train(*arguments):
    return json.loads(run([COMMAND, "train", *arguments, "--json"]).stdout)


def test_half_precision_learns_movielens_as_well(movielens):
    flags = [movielens, "--label", "rating", "--positive-from", 4, "--ignore", "timestamp"]
    aucs = {d: train(*flags, "--dtype", d)["auc"] for d in ("float32", "float16", "bfloat16")}
    print(aucs)
    assert aucs["float32"] > 0.78
    assert max(aucs.values()) - min(aucs.values()) < 0.003


def test_train_takes_every_feature(tmp_path):
    ids = np.random.default_rng(0).zipf(1.3, 20_000)
    data = tmp_path / "clicks.csv"
    data.write_text("label,id\n" + "".join(f"{each % 2},{each}\n" for each in ids))
    flags = [data, "--store", tmp_path / "data", "--dim", 2]
    result = train(
        *(*flags, "--dtype", "bfloat16", "--min-count", 3, "--expire-after", 4),
        *("--optimizer", "sgd,momentum=0.5,nesterov=true", "--lr", 0.01, "--weight-bounds=-3,3"),
        *("--accessor", "click_through,embedx_threshold=5,delete_threshold=0"),
        *("--embed-optimizer", "ftrl,lr=0.5", "--shrink-every", 30),
        *("--export", tmp_path / "export", "--min-score", 20),
    )
    assert result["auc"] > 0.9 and result["waiting_keys"] > 0
    with skv.open(tmp_path / "data") as trained, skv.open(tmp_path / "export") as served:
        stats = trained.stats().variables["features"]
        assert stats.spec.optimizer == skv.SGD(0.01, 0.5, nesterov=True, weight_bounds=(-3, 3))
        assert (stats.spec.admission, stats.spec.expiry) == (skv.MinCount(3), skv.Idle(4))
        assert stats.clock == stats.steps // 30
        assert 0 < len(served["features"]) < stats.rows
        assert contents(served["features"]).items() <= contents(trained["features"]).items()
    run([COMMAND, "shrink", tmp_path / "data", "--now", 100])  # This only sets the clock.
    shrunk = run([COMMAND, "shrink", tmp_path / "data", "--now", 200]).stdout
    assert shrunk.startswith(f"features: dropped {stats.rows:,} of")
    assert "cannot change" in run([COMMAND, "train", *flags, "--dtype", "float16"], status=1).stderr
    assert (
        "no setting x" in run([COMMAND, "train", data, "--optimizer", "sgd,x=1"], status=1).stderr
    )
