"""Every optimizer against PyTorch, or against its formula in NumPy, on every vector target."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sparsekv as skv
from sparsekv import _native

WIDTHS = range(1, 68)
ROWS, STEPS = 3, 5


def by_torch(cls, sparse=False):
    def run(settings, weights, grads):
        given = dataclasses.asdict(settings)
        bounds = given.pop("weight_bounds")
        if sparse:
            del given["weight_decay"]
        parameter = torch.nn.Parameter(torch.tensor(weights))
        optimizer = cls([parameter], **given)
        for grad in map(torch.tensor, grads):
            parameter.grad = grad.to_sparse() if sparse else grad
            optimizer.step()
            if bounds:
                parameter.data.clamp_(*bounds)
        return parameter.detach().numpy()

    return run


def mean(values):
    return values.mean(-1, keepdims=True)


def rowwise_adagrad(o, w, grads):
    total = o.initial_accumulator_value
    for step, g in enumerate(grads):
        g = g + o.weight_decay * w
        total = total + mean(g * g)
        w = w - o.lr / (1 + step * o.lr_decay) * g / (np.sqrt(total) + o.eps)
    return w


def ftrl(o, w, grads):
    z, n = 0, o.initial_accumulator_value
    for g in grads:
        z = z + g - (np.sqrt(n + g * g) - np.sqrt(n)) / o.lr * w
        n = n + g * g
        w = np.where(abs(z) <= o.l1, 0, np.sign(z) * o.l1 - z) / ((o.beta + n**0.5) / o.lr + o.l2)
    return w


def paddle_adagrad(o, w, grads):
    total = 0
    for g in grads:
        w = w - o.lr * g * np.sqrt(o.initial_g2sum / (o.initial_g2sum + total))
        w = np.clip(w, *o.weight_bounds or (-np.inf, np.inf))
        total = total + (g * g if isinstance(o, skv.PaddleStdAdagrad) else mean(g * g))
    return w


def paddle_adagrad_v2(o, w, grads):
    total = 0
    for g in grads:
        total = total + mean(g * g)
        w = w - o.lr * g / (np.sqrt(total) + 1e-8)
    return w


def paddle_adam(o, w, grads):
    (b1, b2), m, v = o.betas, 0, 0
    for step, g in enumerate(grads, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        w = w - o.lr * np.sqrt(1 - b2**step) / (1 - b1**step) * m / (np.sqrt(v) + o.eps)
        if isinstance(o, skv.PaddleSharedAdam):
            m, v = mean(m), mean(v)
    return w


def summary(o, w, grads):
    for g in grads:
        w = o.decay * w + g
    return w


def adam_d2sum(o, w, grads):
    d = total = m = 0
    for g in grads:
        d, total = o.ada_decay * d + 1, o.ada_decay * total + g * g
        m = o.mom_decay * m + (1 - o.mom_decay) * g
        w = w - o.lr * m * np.sqrt((d + d * o.eps) / (total + d * o.eps))
    return w


ADAM = (0.1, (0.8, 0.99), 0.01)
BOTH = [
    (skv.SGD(0.3), by_torch(torch.optim.SGD)),
    (skv.SGD(0.3, 0.9, 0.2, 0.05), by_torch(torch.optim.SGD)),
    (skv.SGD(0.3, 0.9, nesterov=True, weight_bounds=(-0.5, 1)), by_torch(torch.optim.SGD)),
    (skv.Adagrad(0.3, 0.5, 0, 0.1, 0.01), by_torch(torch.optim.Adagrad)),
    (skv.Adagrad(0.3, 0, 0.1, 0.1), by_torch(torch.optim.Adagrad)),
    (skv.AdamW(*ADAM, 0.2), by_torch(torch.optim.AdamW)),
    (skv.FTRL(0.3, l1=0.8, l2=0.2, beta=0.5), ftrl),
]
SPARSE = [
    *BOTH,
    (skv.Adam(*ADAM), by_torch(torch.optim.SparseAdam, sparse=True)),
    (skv.RowwiseAdagrad(0.3, 0.5, 0.1, 0.1, 0.01), rowwise_adagrad),
    (skv.PaddleAdagrad(0.3, 2, weight_bounds=(-1, 1)), paddle_adagrad),
    (skv.PaddleStdAdagrad(0.3, 2), paddle_adagrad),
    (skv.PaddleAdagradV2(0.3), paddle_adagrad_v2),
    (skv.PaddleAdam(*ADAM), paddle_adam),
    (skv.PaddleSharedAdam(*ADAM), paddle_adam),
]
DENSE = [
    *BOTH,
    (skv.Adam(*ADAM, 0.1), by_torch(torch.optim.Adam)),
    (skv.Summary(decay=0.9), summary),
    (skv.AdamD2Sum(0.3, ada_decay=0.9, mom_decay=0.8, eps=0.01), adam_d2sum),
]


@pytest.fixture
def targets():
    def each():
        for name, target in found.items():
            _native.use_vector_target(target)
            yield name

    found = _native.vector_targets()
    yield each
    _native.use_vector_target(0)


def draw(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32).astype(np.float64)


def test_every_optimizer_has_a_reference():
    assert {each._type for each, _ in SPARSE + DENSE} == set(_native.optimizer_types)


@pytest.mark.parametrize(("optimizer", "reference"), SPARSE, ids=lambda x: getattr(x, "_type", ""))
def test_sparse(kv, targets, optimizer, reference):
    keys = np.arange(ROWS)
    for width in WIDTHS:
        first, *grads = draw(width, 1 + STEPS, ROWS, width)
        expected = reference(optimizer, first, grads)
        for target in targets():
            emb = kv.create_sparse(target, width, optimizer=optimizer)
            emb.assign(keys, first)
            for grad in grads:
                emb.push(keys, grad)
            assert_allclose(emb.pull(keys), expected, 1e-5, 3e-6, err_msg=f"{target}, {width}")
            kv.drop(target)


@pytest.mark.parametrize(("optimizer", "reference"), DENSE, ids=lambda x: getattr(x, "_type", ""))
def test_dense(kv, targets, optimizer, reference):
    for width in WIDTHS:
        first, *grads = draw(width, 1 + STEPS, width)
        expected = reference(optimizer, first, grads)
        for target in targets():
            array = kv.create_dense(target, first, optimizer=optimizer)
            for grad in grads:
                array.push(grad)
            assert_allclose(array.pull(), expected, 1e-5, 3e-6, err_msg=f"{target}, {width}")
            kv.drop(target)


@pytest.mark.parametrize(("optimizer", "reference"), SPARSE, ids=lambda x: getattr(x, "_type", ""))
def test_half_precision_lands_beside_the_exact_step(kv, optimizer, reference):
    for dtype, width in itertools.product(["float16", "bfloat16"], [1, 19, 67]):
        emb = kv.create_sparse(f"{dtype}-{width}", width, optimizer=optimizer, dtype=dtype)
        first, grad = draw(width, 2, ROWS, width)
        emb.assign(range(ROWS), first)
        expected = reference(optimizer, emb.pull(range(ROWS)).astype(np.float64), [grad])
        emb.push(range(ROWS), grad)
        spacing = torch.finfo(getattr(torch, dtype)).eps
        assert_allclose(emb.pull(range(ROWS)), expected, spacing, 3e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_assign_rounds_as_pytorch_does(kv, targets, dtype):
    for width in WIDTHS:
        emb = kv.create_sparse(str(width), width, dtype=dtype)
        rows = (draw(width, 12, width) * np.logspace(-9, 3, 12)[:, None]).astype(np.float32)
        for target in targets():
            emb.assign(range(12), rows)
            expected = torch.tensor(rows).to(getattr(torch, dtype)).float().numpy()
            assert (emb.pull(range(12)) == expected).all(), (target, width)
