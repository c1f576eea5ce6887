"""Finite gradients never leave a weight or a state that is not finite."""

import numpy as np
import pytest

import sparsekv as skv
from support import contents

OPTIMIZERS = [
    skv.SGD(lr=10),
    skv.SGD(momentum=0.9, weight_decay=10),
    skv.Adagrad(),
    skv.RowwiseAdagrad(),
    skv.Adam(),
    skv.AdamW(lr=1e20, weight_decay=1e10),
    skv.FTRL(),
    skv.PaddleAdagrad(),
    skv.PaddleStdAdagrad(),
    skv.PaddleAdagradV2(),
    skv.PaddleAdam(),
    skv.PaddleSharedAdam(),
    skv.AdamD2Sum(),
    skv.Summary(),
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda each: type(each).__name__)
def test_finite_values_leave_a_row_that_can_be_copied(optimizer, kv):
    if isinstance(optimizer, skv.AdamD2Sum | skv.Summary):
        variable, keys = kv.create_dense("v", np.ones(19), optimizer=optimizer), ()
    else:
        variable, keys = kv.create_sparse("v", 19, optimizer=optimizer), (7,)
    columns = list(kv.stats().variables["v"].columns)
    for write in (variable.push, variable.add):
        for value in (1e20, 3e38, 3e38, 3e38, -3e38, 1):
            write(*keys, np.full(19, value))
            row = variable.pull(*keys, columns=columns)
            assert all(np.isfinite(each).all() for each in row.values()), (value, row)
            variable.assign(*keys, row)


def test_a_row_trains_on_after_a_gradient_that_overflows_its_state(kv):
    emb = kv.create_sparse("emb", 1, optimizer=skv.Adagrad(lr=1), initializer=skv.Constant(0))
    emb.push([1], [[1e20]])
    emb.push([1], [[2]])
    assert contents(emb) == {1: [pytest.approx(-1)]}
