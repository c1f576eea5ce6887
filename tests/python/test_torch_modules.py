"""Embedding, EmbeddingBag, the collection and prefetch."""

import numpy as np
import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, Server, contents, fill_beyond_memory, wait_until


@pytest.fixture
def emb(kv):
    return kv.create_sparse("emb", 2, **PLAIN_SGD)


def assert_same_step(theirs, ours, *arguments):
    """Compares the output, the gradient of any per-sample weights, and the rows after a step."""
    optimizers = [torch.optim.SGD(theirs.parameters(), 1), skt.SparseOptimizer(ours)]
    results = []
    for module, optimizer in zip([theirs, ours], optimizers, strict=True):
        own = [
            a.clone().requires_grad_() if a is not None and a.is_floating_point() else a
            for a in arguments
        ]
        output = module(*own)
        (output * torch.arange(output.numel()).reshape(output.shape)).sum().backward()
        optimizer.step()
        results.append([output, *(a.grad for a in own if a is not None and a.requires_grad)])
    assert_close(results[1], results[0])
    assert_close(tensor(ours.variable.pull(range(len(theirs.weight)))), theirs.weight.detach())


@pytest.mark.parametrize("padding_idx", [None, 3, -1])
@pytest.mark.parametrize("keys", [tensor(3), tensor([[3, 1], [9, 1]]), tensor([]).long()])
def test_embedding_takes_pytorchs_arguments(emb, keys, padding_idx):
    matrix = torch.randn(10, 2)
    ours = skt.Embedding.from_pretrained(emb, matrix, freeze=False, padding_idx=padding_idx)
    theirs = nn.Embedding.from_pretrained(matrix, freeze=False, padding_idx=padding_idx)
    assert_same_step(theirs, ours, keys)


@pytest.mark.parametrize("dim", [1, 19])
@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize(
    ("keys", "offsets", "include_last_offset"),
    [
        ([[3, 3], [1, 3], [4, 5]], None, False),
        ([3, 1, 1, 4, 3, 5], [0, 1, 1, 4, 6], False),
        ([3, 1, 1, 4, 3, 5], [0, 1, 1, 4, 6], True),
        ([], [0, 0], False),
    ],
)
def test_bags_take_pytorchs_arguments(
    kv, keys, offsets, include_last_offset, mode, padding_idx, dim
):
    torch.manual_seed(0)
    keys = tensor(keys, dtype=torch.int32)
    weights = torch.randn(keys.shape) if mode == "weighted" else None
    options = {
        "mode": mode.replace("weighted", "sum"),
        "padding_idx": padding_idx,
        "include_last_offset": include_last_offset,
        "freeze": False,
    }
    matrix = torch.randn(6, dim)
    ours = skt.EmbeddingBag.from_pretrained(
        kv.create_sparse("emb", dim, **PLAIN_SGD), matrix, **options
    )
    theirs = nn.EmbeddingBag.from_pretrained(matrix, **options)
    assert_same_step(theirs, ours, keys, offsets and tensor(offsets, dtype=torch.int32), weights)


@pytest.mark.parametrize(
    "arguments",
    [
        ([1, 2],),
        ([[1, 2]], [0]),
        ([1, 2], [1]),
        ([1, 2], [0, 3]),
        ([1, 2], [0, 2, 1]),
        ([1, 2], [0], [1.0]),
        ([1, 2], [0], [1.0, 1.0]),
        ([1.0, 2.0], [0]),
    ],
)
def test_bad_bags_are_refused(emb, arguments):
    with pytest.raises(skv.ArgumentError):
        skt.EmbeddingBag(emb, "mean")(*map(tensor, arguments))


def test_an_empty_bag_is_zeros_and_gives_no_gradient(emb):
    emb.assign([3, 4, 5], [[1, 1], [2, 2], [4, 4]])
    bag = skt.EmbeddingBag(emb)
    optimizer = skt.SparseOptimizer(bag)
    output = bag(tensor([3, 4, 5]), tensor([0, 1, 1]))
    assert output.tolist() == [[1, 1], [0, 0], [3, 3]]
    output.backward(tensor([[1.0, 1], [100, 100], [2, 2]]))
    optimizer.step()
    assert contents(emb) == {3: [0, 0], 4: [1, 1], 5: [3, 3]}


def test_padding_and_missing_keys(kv):
    emb = kv.create_sparse("emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(5))
    module = skt.Embedding(emb, padding_idx=-1)
    optimizer = skt.SparseOptimizer(module)
    output = module(tensor([-1, 2]))
    assert output.tolist() == [[0], [5]]
    output.sum().backward()
    optimizer.step()
    assert contents(emb) == {2: [4]}
    assert skt.Embedding(emb, missing="zeros")(tensor([2, 3])).tolist() == [[4], [0]]


def test_evaluation_and_frozen_modules_change_nothing(emb):
    frozen = skt.Embedding.from_pretrained(emb, [[1, 2]], keys=[70])
    trained = skt.Embedding(emb).eval()
    optimizer = skt.SparseOptimizer([frozen, trained])
    assert not frozen(tensor([70, 71])).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not trained(tensor([70, 71])).requires_grad
    optimizer.step()
    assert contents(emb) == {70: [1, 2]}
    assert frozen.requires_grad_()(tensor([70])).requires_grad


def test_a_bad_matrix_assigns_nothing(emb):
    matrix = np.ones((3_000_000, 2))
    matrix[-1, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        skt.Embedding.from_pretrained(emb, matrix)
    assert len(emb) == 0


def test_callers_may_reuse_their_tensors_before_the_step(emb):
    module = skt.Embedding(emb)
    optimizer = skt.SparseOptimizer(module)
    keys, grad = tensor([1]), torch.ones(1, 2)
    output = module(keys).mul_(1)
    keys += 1
    output.backward(grad)
    grad *= 9
    optimizer.step()
    assert contents(emb) == {1: [-1, -1]}


def test_outputs_follow_the_modules_device_and_type(emb):
    model = nn.Sequential(skt.EmbeddingBag(emb), nn.Linear(2, 1)).to(torch.bfloat16)
    optimizer = skt.SparseOptimizer(model)
    model(tensor([[1]])).sum().backward()
    optimizer.step()
    assert contents(emb) == {1: (-model[1].weight[0]).tolist()}
    assert model.to("meta")(tensor([[1]])).device.type == "meta"


class KeyedJagged:
    """The methods of TorchRec's KeyedJaggedTensor that a collection uses."""

    def __init__(self, keys, values, offsets, weights):
        self.keys, self.values = lambda: keys, lambda: tensor(values)
        self.offsets, self.weights_or_none = lambda: tensor(offsets), lambda: tensor(weights)
        self.weights = self.weights_or_none


@pytest.mark.parametrize(
    "features",
    [
        {
            "seen": (tensor([1, 2, 2]), tensor([0, 2]), tensor([1.0, 1, 2])),
            "bought": [tensor([2]), tensor([0, 0])],
            "user": tensor([[1], [2]]),
        },
        KeyedJagged(
            ["user", "unused", "seen", "bought"],
            values=[1, 2, 9, 1, 2, 2, 2],
            offsets=[0, 1, 2, 3, 3, 5, 6, 6, 7],
            weights=[1.0, 1, 1, 1, 1, 2, 1],
        ),
    ],
    ids=["dict", "jagged"],
)
def test_a_collection_makes_one_read_and_one_write(client, features, monkeypatch):
    items, users = (client.create_sparse(name, 1, **PLAIN_SGD) for name in ("items", "users"))
    items.assign([1, 2], [1, 10])
    users.assign([1, 2], [100, 200])
    collection = skt.EmbeddingBagCollection(
        {"seen": items, "bought": items, "user": users}, is_weighted=True
    )
    optimizer = skt.SparseOptimizer(collection)
    calls = []

    class Counting:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(client._native, name)

    monkeypatch.setattr(client._rows, "_native", Counting())
    pooled = collection(features)
    sum(pooled.values()).sum().backward()
    optimizer.step()

    # known_spec is answered from the client's cache.
    assert [call for call in calls if call != "known_spec"] == ["pull_planned", "write"]
    assert {name: rows.flatten().tolist() for name, rows in pooled.items()} == {
        "seen": [11, 20],
        "bought": [0, 10],
        "user": [100, 200],
    }
    assert (contents(items), contents(users)) == ({1: [0], 2: [6]}, {1: [99], 2: [199]})
    with pytest.raises(ValueError, match="seen"):
        collection({"user": tensor([[1]])})


def test_the_weights_of_a_jagged_tensor_count_only_if_the_collection_is_weighted(emb):
    emb.assign([1], [[1, 2]])
    features = KeyedJagged(["a"], values=[1], offsets=[0, 1], weights=[10.0])
    unweighted = skt.EmbeddingBagCollection({"a": emb}, is_weighted=False)
    assert unweighted(features)["a"].tolist() == [[1, 2]]
    with pytest.raises(skv.ArgumentError, match="is_weighted"):
        skt.EmbeddingBagCollection({"a": emb})(features)


@pytest.fixture
def small_server(tmp_path):
    """A client of one server whose budget is 16 MiB."""
    server = Server("--dir", tmp_path / "data", "--save-root", tmp_path, "--memory", "16MiB")
    try:
        with skv.connect(server.address) as store:
            yield store
    finally:
        server.kill()


@pytest.mark.parametrize("kind", ["spilling", "small_server"])
def test_prefetching_brings_coming_batches_in_from_disk(request, tmp_path, kind):
    store = request.getfixturevalue(kind)
    emb = store.create_sparse("emb", 128, **PLAIN_SGD)
    for keys in np.arange(40_000).reshape(-1, 2000):
        emb.assign(keys, np.repeat(keys, 128).reshape(-1, 128))
    # A load that does not fit in memory puts every row on disk.
    store.save_all(tmp_path / "save")
    store.load_all(tmp_path / "save")
    # Until the old table is freed, the store might spill the prefetched rows again.
    wait_until(lambda: store.stats().memory_bytes < 8 << 20)

    def stats():
        return store.stats().variables["emb"]

    assert stats().rows_in_memory == 0
    batches = list(np.arange(500).reshape(5, 100))
    loader = iter(skt.prefetch(batches, lambda batch: {emb: batch}, depth=2))
    next(loader)
    # Nothing has been pulled, so only the prefetch can bring in the first three batches.
    wait_until(lambda: stats().rows_in_memory == 300)
    assert emb.pull(range(300))[:, 0].tolist() == list(range(300))
    assert stats().disk_lookups == 300


def test_prefetching_looks_ahead_and_serves_no_stale_row(spilling):
    emb = spilling.create_sparse("emb", 1, **PLAIN_SGD)
    emb.assign([7], [0])
    fill_beyond_memory(spilling)
    module = skt.Embedding(emb)
    optimizer = skt.SparseOptimizer(module)
    asked = []

    def keys_of(batch):
        asked.append(batch)
        return {emb: batch}

    loader = skt.prefetch(torch.utils.data.DataLoader([7] * 5), keys_of, depth=2)
    seen = []
    for _ in range(2):
        for batch in loader:
            output = module(batch)
            seen.append((len(asked), output.item()))
            output.sum().backward()
            optimizer.step()
    assert (len(loader), loader.batch_size) == (5, 1)
    assert seen == list(zip([3, 4, 5, 5, 5, 8, 9, 10, 10, 10], range(0, -10, -1), strict=True))


def test_prefetching_gives_the_batches_before_an_error(emb):
    def batches():
        yield [1]
        raise OSError

    loader = iter(skt.prefetch(batches(), lambda batch: {emb: batch}))
    assert next(loader) == [1]
    with pytest.raises(OSError):
        next(loader)
