"""200 steps beside PyTorch's own modules and optimizers."""

import numpy as np
import pytest
import torch
from torch import nn

import sparsekv as skv
import sparsekv.torch as skt
from support import fill_beyond_memory

ROWS, DIM, STEPS = 300, 8, 200
OPTIMIZERS = {
    "sgd": (skv.SGD(0.1), lambda weights: torch.optim.SGD(weights, 0.1)),
    "adagrad": (skv.Adagrad(0.05, 0.01), lambda weights: torch.optim.Adagrad(weights, 0.05, 0.01)),
    "adam": (skv.Adam(0.01), lambda weights: torch.optim.SparseAdam(weights, 0.01)),
}
torch.sparse.check_sparse_tensor_invariants.disable()


class Evictor:
    """Now and then pushes a spilling store's rows out to disk."""

    def __init__(self, store):
        self.store = store if repr(store).startswith("LargeScaleKV('") else None

    def before(self, step):
        if self.store and step % 50 == 1:
            fill_beyond_memory(self.store)

    def check(self, name):
        assert not self.store or self.store.stats().variables[name].disk_lookups > 0


def make_pair(kind, variable):
    """Returns PyTorch's module and ours, with the same weights.

    PyTorch's max pooling has no sparse gradient.
    """
    if kind == "rows":
        theirs = nn.Embedding(ROWS, DIM, sparse=True)
        return theirs, skt.Embedding.from_pretrained(variable, theirs.weight, freeze=False)
    theirs = nn.EmbeddingBag(ROWS, DIM, mode=kind, sparse=kind != "max")
    return theirs, skt.EmbeddingBag.from_pretrained(variable, theirs.weight, False, mode=kind)


def make_batch(kind):
    keys = (ROWS * torch.rand(96) ** 2).long()
    if kind == "rows":
        return (keys[:32],)
    offsets = torch.cat([torch.zeros(1).long(), torch.randint(97, (31,)).sort().values])
    return (keys, offsets, torch.rand(96)) if kind == "sum" else (keys, offsets)


@pytest.mark.parametrize("scale", [1, 1e-2], ids=["ordinary", "gradients_near_1e-4"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kind", ["rows", "sum", "mean", "max"])
def test_sparse_variables(store, kind, optimizer, scale, record_property):
    torch.manual_seed(0)
    settings, make_optimizer = OPTIMIZERS[optimizer]
    variable = store.create_sparse("emb", DIM, optimizer=settings)
    theirs, ours = make_pair(kind, variable)
    heads = [nn.Linear(DIM, 1), nn.Linear(DIM, 1)]
    heads[1].load_state_dict(heads[0].state_dict())
    optimizers = [make_optimizer(theirs.parameters()), skt.SparseOptimizer(ours)]
    optimizers += [torch.optim.SGD(head.parameters(), 0.01) for head in heads]
    evictor = Evictor(store)
    first = theirs.weight.detach().clone()

    for step in range(STEPS):
        evictor.before(step)
        batch, targets = make_batch(kind), torch.randn(32, 1)
        for module, head in zip([theirs, ours], heads, strict=True):
            (scale * nn.functional.mse_loss(head(module(*batch)), targets)).backward()
        if kind == "max":
            touched = batch[0].unique()
            theirs.weight.grad = torch.sparse_coo_tensor(
                touched[None], theirs.weight.grad[touched], (ROWS, DIM)
            )
        for each in optimizers:
            each.step()
            each.zero_grad()

    expected = theirs.weight.detach()
    error = np.abs(variable.pull(range(ROWS)) - expected.numpy()).max()
    record_property("error", float(error))
    assert error < 1e-5
    assert (expected - first).abs().max() > 1e-4
    evictor.check("emb")


@pytest.mark.parametrize("scale", [1, 1e-4])
def test_dense_variables(store, scale, record_property):
    torch.manual_seed(0)
    theirs = nn.Parameter(torch.randn(40, 70))
    optimizer = torch.optim.Adam([theirs], 0.01)
    ours = store.create_dense("w", theirs, optimizer=skv.Adam(0.01))
    evictor = Evictor(store)
    for step in range(STEPS):
        evictor.before(step)
        inputs, targets = torch.randn(32, 40), torch.randn(32, 70)
        pulled = torch.from_numpy(ours.pull()).requires_grad_()
        for weight in (theirs, pulled):
            (scale * (inputs @ weight - targets).square().sum(1).mean()).backward()
        ours.push(pulled.grad)
        optimizer.step()
        optimizer.zero_grad()
    error = np.abs(ours.pull() - theirs.detach().numpy()).max()
    record_property("error", float(error))
    assert error < 1e-5
