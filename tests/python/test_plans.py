"""Store.plan, and the plans and shared round trips behind PyTorch's modules."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, contents


def test_a_plan_pools_and_pushes_as_plain_calls_do(store, kv_twin):
    rng = np.random.default_rng(0)
    options = {"admission": skv.MinCount(2), "accessor": skv.ClickThrough()}
    for each in store, kv_twin:
        each.create_sparse("users", 3)
        each.create_sparse("items", 5, **options)
    for _ in range(4):
        users, items = rng.integers(50, size=(8, 2)), rng.integers(30, size=12)
        factors, clicks = np.float32([1, 2, 0.5] * 4), np.float64([1, 0, 1])
        plan = store.plan(
            [skv.Lookup("users", users), skv.Lookup("items", items, "sum", [0, 0, 5], factors)]
        )
        rows = kv_twin["items"].pull(items) * factors[:, None]
        assert (plan.outputs[0] == kv_twin["users"].pull(users)).all()
        np.testing.assert_allclose(
            plan.outputs[1], [0 * rows[0], sum(rows[:5]), sum(rows[5:])], atol=1e-6
        )

        grads = [rng.standard_normal(output.shape, np.float32) for output in plan.outputs]
        plan.push([grads[0], {"weights": grads[1], "click": clicks}], lr={"users": 0.5})
        by_key = np.repeat(grads[1], [0, 5, 7], axis=0) * factors[:, None]
        kv_twin["users"].push(users, grads[0], lr=0.5)
        kv_twin["items"].push(items, by_key, click=np.repeat(clicks, [0, 5, 7]))
    for name in "users", "items":
        assert contents(store[name]) == contents(kv_twin[name]) != {}


@pytest.fixture
def kv_twin():
    with skv.LargeScaleKV() as twin:
        yield twin


def test_a_plan_refuses_bad_input(kv):
    emb = kv.create_sparse("emb", 2, **PLAIN_SGD)
    kv.create_dense("bias", [0])
    for lookup, phrase in [
        (skv.Lookup("bias", [1]), "is dense"),
        (skv.Lookup("emb", [1], "max"), "mode must be"),
        (skv.Lookup("emb", [1], "sum"), "2-D without offsets"),
        (skv.Lookup("emb", [1], "sum", [0, 2]), "within the 1 keys"),
        (skv.Lookup("emb", [1], None, [0]), "offsets need"),
        (skv.Lookup("emb", [[1]], "mean", weights=[[1]]), "weights need"),
        (skv.Lookup("emb", [[1]], "sum", weights=[1, 2]), "weights of shape"),
    ]:
        with pytest.raises(skv.ArgumentError, match=phrase):
            kv.plan([lookup])
    with pytest.raises(TypeError, match="Lookup"):
        kv.plan({"emb": [1]})
    plan = kv.plan([skv.Lookup("emb", [[1, 2], [1, 1]], "mean")])
    for grads, phrase in [
        (np.ones((2, 2)), "list of 1"),
        ([np.ones((4, 2))], r"need \(2, 2\)"),
        ([{"weights": np.ones((2, 2)), "count": 1}], "may have"),
        ([np.full((2, 2), np.inf)], "key 1 has inf"),
    ]:
        with pytest.raises(skv.ArgumentError, match=phrase):
            plan.push(grads)
    plan.push([np.ones((2, 2))])
    assert contents(emb) == {1: [-1.5, -1.5], 2: [-0.5, -0.5]}


def test_a_collection_trains_only_the_tables_that_the_backward_pass_reaches(kv):
    variables = {name: kv.create_sparse(name, 1, **PLAIN_SGD) for name in "abc"}
    collection = skt.EmbeddingBagCollection(variables)
    optimizer = skt.SparseOptimizer(collection)
    pooled = collection(dict.fromkeys("abc", torch.tensor([[1]])))
    (pooled["a"] + pooled["b"]).sum().backward(inputs=[collection.tables.a.weight])
    pooled["b"].sum().mul(5).backward()
    optimizer.step()
    assert [contents(each) for each in variables.values()] == [{1: [-1]}, {1: [-5]}, {}]
    assert kv.stats().variables["c"].steps == 0


def test_gradients_of_several_passes_are_added_one_by_one(kv):
    emb = kv.create_sparse("emb", 1, **PLAIN_SGD)
    module = skt.EmbeddingBag(emb, "sum")
    optimizer = skt.SparseOptimizer(module)
    # Summed ahead, the second pass would add 2 and not be rounded away.
    for grads in [[2.0**24], [0.0]], [[1.0], [1.0]]:
        module(torch.tensor([[1], [1]])).backward(torch.tensor(grads))
    optimizer.step()
    assert contents(emb) == {1: [-(2**24)]}


class Separate:
    """Three modules on servers, whose rows are their keys, and a count of the round trips."""

    def __init__(self, client, monkeypatch):
        self.variables = [client.create_sparse(name, 2, **PLAIN_SGD) for name in "abc"]
        for variable in self.variables:
            variable.assign(range(4), np.arange(4).repeat(2).reshape(4, 2))
        self.a, self.b = skt.Embedding(self.variables[0]), skt.EmbeddingBag(self.variables[1])
        self.padded = skt.Embedding(self.variables[2], padding_idx=9)
        self.optimizer = skt.SparseOptimizer([self.a, self.b, self.padded])
        self.pulls, pull = 0, client._rows.pull_planned

        def counting(*arguments):
            self.pulls += 1
            return pull(*arguments)

        monkeypatch.setattr(client._rows, "pull_planned", counting)


@pytest.fixture
def separate(client, monkeypatch):
    return Separate(client, monkeypatch)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_separate_modules_share_one_round_trip(separate, mode):
    keys = torch.tensor([[1, 3], [2, 2]])
    with mode():
        outputs = [separate.a(keys).flatten(1), separate.b(keys), separate.padded(keys + 7)[:, 1]]
        keys.zero_()
        assert torch.cat(outputs[:2], dim=1).tolist() == [[1, 1, 3, 3, 2, 2], [2] * 6]
    assert outputs[0].shape == (2, 4) and outputs[2].tolist() == [[0, 0], [0, 0]]
    assert separate.pulls == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return torch.from_numpy(rows.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def doubled_as_from_cpp(rows):
    with torch._C.DisableTorchFunctionSubclass():
        return rows * 2


class Reshaped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.reshape(2)

    @staticmethod
    def backward(ctx, grad):
        return grad.reshape(1, 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: rows * 2,
        lambda rows: rows.mul_(2),
        lambda rows: torch.add(input=rows, other=rows),
        lambda rows: rows.unsqueeze(0).mul_(2)[0],
        lambda rows: torch.nn.functional.linear(torch.eye(1) * 2, rows.T),
        doubled_as_from_cpp,
        lambda rows: torch.compile(lambda x: x * 2, backend="aot_eager")(rows),
        Doubled.apply,
        lambda rows: Reshaped.apply(rows)[None] * 2,
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_any_first_use_of_an_output_gets_its_values_and_passes_gradients_back(separate, use):
    rows = separate.a(torch.tensor([3]))
    assert rows.requires_grad and separate.pulls == 0
    result = use(rows)
    assert result.tolist() == [[6, 6]]
    result.sum().backward()
    separate.optimizer.step()
    assert contents(separate.variables[0])[3] == [1, 1]


@pytest.mark.parametrize(
    "read",
    [
        torch.Tensor.tolist,
        lambda rows: rows.numpy().tolist(),
        lambda rows: np.asarray(rows).tolist(),
        lambda rows: np.from_dlpack(rows).tolist(),
        lambda rows: torch.as_tensor(rows).tolist(),
        lambda rows: copy.deepcopy(rows).tolist(),
        lambda rows: pickle.loads(pickle.dumps(rows)).tolist(),
        lambda rows: [row.tolist() for row in rows],
    ],
)
def test_an_output_can_be_read_in_any_way(separate, read):
    with torch.no_grad():
        assert read(separate.a(torch.tensor([3]))) == [[3, 3]]


def test_a_lookup_inside_a_reentrant_checkpoint_is_trained(separate):
    anchor = torch.zeros(1, requires_grad=True)
    rows = checkpoint(lambda _: separate.a(torch.tensor([3])), anchor, use_reentrant=True)
    (rows * 2).sum().backward()
    separate.optimizer.step()
    assert contents(separate.variables[0])[3] == [1, 1]


def test_an_output_can_become_a_leaf_or_be_detached(separate):
    with torch.no_grad():
        leaf, other_leaf = (separate.a(torch.tensor([3])) for _ in range(2))
    assert leaf.requires_grad_() is leaf
    other_leaf.requires_grad = True
    for each in leaf, other_leaf:
        Doubled.apply(each).sum().backward()
        assert each.grad.tolist() == [[2, 2]]
    assert not Doubled.apply(separate.a(torch.tensor([3])).detach_()).requires_grad


def test_reading_an_outputs_memory_directly_is_an_error(separate):
    with torch.no_grad():
        rows = separate.a(torch.tensor([3]))
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(rows)
    assert torch.from_dlpack(torch.utils.dlpack.to_dlpack(rows.contiguous())).tolist() == [[3, 3]]


def test_an_output_has_the_rows_as_of_its_call(separate, servers):
    keys = torch.tensor([3])
    rows = separate.a(keys)
    with skv.connect(servers.addresses) as other:
        other["a"].assign([3], [[7, 7]])
    later, seen = separate.a(keys), []
    thread = threading.Thread(target=lambda: seen.append(later.tolist()))
    thread.start()
    thread.join()
    assert (rows.tolist(), seen) == ([[3, 3]], [[[7, 7]]])


def test_a_failed_pull_raises_at_each_use(separate, client):
    client.drop("a")
    client.create_dense("a", [0, 0])
    rows = separate.a(torch.tensor([3]))
    assert len(separate.variables[1]) == 4
    for _ in range(2):
        with pytest.raises(skv.ArgumentError, match="dense"):
            rows.sum()
