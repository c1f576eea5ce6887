"""torch.distributed.checkpoint in one process. test_frameworks.py has whole runs."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import sparsekv as skv
import sparsekv.torch as skt
from sparsekv.torch.dcp import LoadPlanner
from support import contents
from twins import assert_like_plain, outputs, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def state_of(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return dict(zip(["model_state_dict", "optim_state_dict"], states, strict=True))


def growing(kv, name, size=None):
    """A table that starts with no rows, inside a wrapper that changes the names in its state."""
    variable = kv.create_sparse(name, 2, optimizer=skv.Adam(), seed=len(name))
    model = torch.nn.Sequential(skt.Embedding(variable, num_embeddings=size))
    return torch.compile(model, backend="eager"), skt.SparseOptimizer(model)


def step(model, optimizer, keys):
    model[0](torch.tensor(keys)).square().sum().backward()
    optimizer.step()


def test_the_helpers_go_back_to_a_checkpoint(build, tmp_path):
    def program(build):
        model, optimizer = build()
        train(model, optimizer, range(2))
        path = tmp_path / type(build).__name__
        dcp.save(state_of(model, optimizer), checkpoint_id=path)
        train(model, optimizer, range(2, 4))
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=path, planner=LoadPlanner())
        set_state_dict(model, optimizer, **state)
        train(model, optimizer, range(4, 6))
        return outputs(model)

    assert_like_plain(program, build)


@pytest.mark.parametrize("size", [None, 3])
def test_only_our_planner_loads_rows_that_the_table_lacks(kv, tmp_path, size):
    first, first_optimizer = growing(kv, "first", size)
    step(first._orig_mod, first_optimizer, [1, -5, 2**40])
    dcp.save(state_of(first, first_optimizer), checkpoint_id=tmp_path)
    second, second_optimizer = growing(kv, "second", size)
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch|Missing key"):
        dcp.load(state_of(second, second_optimizer), checkpoint_id=tmp_path)

    state = state_of(second, second_optimizer)
    dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
    set_state_dict(second, second_optimizer, **state)
    step(first._orig_mod, first_optimizer, [1, 7])
    step(second._orig_mod, second_optimizer, [1, 7])
    assert contents(kv["second"]) == contents(kv["first"])


@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, LoadPlanner])
def test_a_load_in_place_alone_is_an_error_at_the_next_step(build, tmp_path, planner):
    model, optimizer = build()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    train(model, optimizer, range(1))
    dcp.load(model.state_dict(), checkpoint_id=tmp_path, planner=planner())
    with pytest.raises(skv.ArgumentError, match="load_state_dict"):
        train(model, optimizer, range(1))


def test_a_flattened_optimizer_state_is_refused(build):
    model, optimizer = build()
    train(model, optimizer, range(1))
    options = {"flatten_optimizer_state_dict": True}
    state = state_of(model, optimizer, **options)
    with pytest.raises(skv.ArgumentError, match="without flatten_optimizer_state_dict"):
        set_state_dict(model, optimizer, **state, options=StateDictOptions(**options))


@pytest.mark.parametrize("saved_size", [None, 3])
@pytest.mark.parametrize("size", [None, 3])
def test_a_models_state_as_the_outermost_dict(kv, tmp_path, saved_size, size):
    first = skt.Embedding(kv.create_sparse("first", 2), num_embeddings=saved_size)
    second = skt.Embedding(kv.create_sparse("second", 2), num_embeddings=size)
    first.variable.assign([1], [[5, 6]])
    dcp.save(first.state_dict(), checkpoint_id=tmp_path)
    state = second.state_dict()
    if saved_size and not size:
        with pytest.raises(dcp.CheckpointException, match="give the module num_embeddings"):
            dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
        return
    dcp.load(state, checkpoint_id=tmp_path, planner=LoadPlanner())
    second.load_state_dict(state)
    assert second(torch.arange(3)).equal(first(torch.arange(3)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("size", [None, 2])
def test_a_load_that_is_not_passed_on_fails_the_next_lookup(kv, tmp_path, size):
    module = skt.Embedding(kv.create_sparse("emb", 1), num_embeddings=size)
    module.variable.assign([0], [1])
    dcp.save({"model": module.state_dict()}, checkpoint_id=tmp_path)
    module.variable.assign([0], [2])
    for planner in None, LoadPlanner():
        dcp.load({"model": module.state_dict()}, checkpoint_id=tmp_path, planner=planner)
        with torch.no_grad(), pytest.raises(skv.ArgumentError, match="load_state_dict"):
            module(torch.tensor([0]))
