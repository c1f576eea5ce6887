"""The clock of expiry, as Python gives it."""

import pytest

import sparsekv as skv


def test_a_time_in_another_unit_must_be_asked_for(store):
    emb = store.create_sparse("emb", 1, expiry=skv.Idle(30))
    emb.push([1], [1])
    assert emb.shrink(now=20_000) == 0
    with pytest.raises(skv.ArgumentError, match=r"allow.jump"):
        emb.shrink(now=20_000 * 86_400)
    assert len(emb) == 1 and store.stats().variables["emb"].clock == 20_000
    assert emb.shrink(now=20_000 * 86_400, allow_jump=True) == 1
