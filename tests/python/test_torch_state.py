"""state_dict, deep copies and pickles of stored models, against the plain model."""

import copy
import gc
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import ray.cloudpickle
import safetensors.torch
import torch
from torch import nn, tensor
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, contents, image, run_python
from twins import Model, Plain, assert_like_plain, outputs, train


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def test_a_saved_state_loads_in_a_new_process(kv, tmp_path):
    model = nn.Sequential(skt.EmbeddingBag(kv.create_sparse("a", 4, seed=1)), nn.Linear(4, 1))
    optimizer = skt.SparseOptimizer(model)
    model(tensor([[-5, 2**62]])).sum().backward()
    optimizer.step()
    keys = tensor([[-5, 2**62], [7, 8]])  # The last two have no rows.
    torch.save([model.state_dict(), keys, model(keys)], tmp_path / "model.pt")
    assert list(model.state_dict()) == ["0.keys", "0.rows", "0.seed", "1.weight", "1.bias"]
    code = """
        import torch, sparsekv as skv, sparsekv.torch as skt
        bag = skt.EmbeddingBag(skv.LargeScaleKV().create_sparse("other", 4))
        model = torch.nn.Sequential(bag, torch.nn.Linear(4, 1))
        state, keys, expected = torch.load("model.pt")
        model.load_state_dict(state)
        assert model(keys).equal(expected) and len(bag.variable) == 2
    """
    run_python(code, cwd=tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_resuming_from_both_states_in_either_order(build, order):
    def program(build):
        model, optimizer = build()
        train(model, optimizer, range(3))
        states = through_safetensors(model.state_dict()), through_file(optimizer.state_dict())
        train(model, optimizer, range(3, 6))
        uninterrupted = outputs(model)
        model, optimizer = build(seed=1)
        for part, state in list(zip([model, optimizer], states, strict=True))[::order]:
            part.load_state_dict(state)
        train(model, optimizer, range(3, 6))
        assert outputs(model).equal(uninterrupted)
        return uninterrupted

    assert_like_plain(program, build)


def test_early_stopping_goes_back_and_keeps_the_optimizers_state(build):
    def program(build):
        model, optimizer = build()
        train(model, optimizer, range(2))
        kept = [
            copy.deepcopy(model.state_dict()),
            {k: v.detach().cpu().clone() for k, v in model.state_dict().items()},
        ]
        results = []
        for best in kept:
            train(model, optimizer, range(2, 5))
            model.load_state_dict(best)
            results.append(outputs(model))
        train(model, optimizer, range(5, 7))
        model.tower.load_state_dict({k[6:]: v for k, v in best.items() if k.startswith("tower.")})
        train(model, optimizer, [7])
        return *results, outputs(model)

    assert_like_plain(program, build)


def test_loading_a_state_that_was_never_copied_changes_nothing(build):
    def program(build):
        model, optimizer = build()
        state = model.state_dict()
        train(model, optimizer, range(3))
        model.load_state_dict(state)
        return outputs(model)

    assert_like_plain(program, build)


def test_the_state_of_a_frozen_table_is_kept(build):
    def program(build):
        model, optimizer = build()
        train(model, optimizer, range(2))
        model.tower.requires_grad_(False)
        states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        model, optimizer = build(seed=1)
        for part, state in zip([model, optimizer], states, strict=True):
            part.load_state_dict(state)
        train(model, optimizer, range(2, 4))
        return outputs(model)

    assert_like_plain(program, build)


def test_a_state_without_a_tables_entry_resets_its_optimizer(kv):
    module = skt.Embedding(kv.create_sparse("emb", 1, optimizer=skv.Adam()))
    optimizer = skt.SparseOptimizer(module)
    module.variable.push([1], [1])
    before = contents(module.variable)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {}})
    entry = optimizer.state_dict()["state"][0]
    assert (entry["step"], entry["exp_avg"], contents(module.variable)) == (0, 0, before)


def test_a_checkpoint_refuses_a_state_from_before_a_step(kv, tmp_path):
    module = skt.Embedding(kv.create_sparse("emb", 1))
    optimizer, state = skt.SparseOptimizer(module), module.state_dict()
    module.variable.push([1], [1])  # Other trainers may go on.
    skt.save_checkpoint(kv, tmp_path, state)
    module(tensor([1])).sum().backward()
    optimizer.step()
    with pytest.raises(skv.ArgumentError, match="trained since this state was taken"):
        skt.save_checkpoint(kv, tmp_path, state)


def test_states_cross_to_and_from_the_plain_model(build):
    plain, plain_optimizer = Plain()(seed=3)
    train(plain, plain_optimizer, range(3))
    model, optimizer = build()
    model.load_state_dict(plain.state_dict())
    if isinstance(optimizer, skt.DistributedOptimizer):
        optimizer.load_state_dict(plain_optimizer.state_dict())
        train(model, optimizer, range(3, 5))
        train(plain, plain_optimizer, range(3, 5))
    assert_close(outputs(model), outputs(plain))
    if model.bag.num_embeddings is not None:
        (other := Model(seed=4)).load_state_dict(model.state_dict())
        assert_close(outputs(other), outputs(plain))


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda m: through_file(m, weights_only=False)])
def test_a_copy_has_its_own_rows(build, copier):
    def program(build):
        model, optimizer = build()
        train(model, optimizer, range(2))
        best = copier(model)
        train(model, optimizer, range(2, 4))
        results = [outputs(best), outputs(model)]
        best.load_state_dict(model.state_dict())  # As a target network is updated.
        train(model, optimizer, range(4, 6))
        results += [outputs(best), outputs(model)]
        model.load_state_dict(best.state_dict())
        return *results, outputs(model)

    assert_like_plain(program, build)


def test_training_a_deep_copy_names_share(kv):
    emb = kv.create_sparse("emb", 1, **PLAIN_SGD)
    model = nn.Sequential(skt.Embedding(emb), nn.Linear(1, 1))
    teacher = copy.deepcopy(model)
    with pytest.raises(skv.ArgumentError, match="share"):
        skt.SparseOptimizer(teacher)
    optimizer = skt.SparseOptimizer([model, teacher])
    with torch.no_grad():
        target = teacher(tensor([1]))
    (model(tensor([1])) - target).sum().backward()
    optimizer.step()
    teacher(tensor([1])).sum().backward()
    for each in optimizer, torch.optim.SGD(teacher.parameters()):
        with pytest.raises(skv.ArgumentError, match="share"):
            each.step()


def test_shared_copies_and_other_processes_train_the_same_table(client):
    emb = client.create_sparse("emb", 1, **PLAIN_SGD)
    model = skt.Embedding(emb)
    pickles = ForkingPickler.dumps(model), ray.cloudpickle.dumps(model)
    for twin in skt.share(model), *map(pickle.loads, pickles):
        optimizer = skt.SparseOptimizer(twin)
        twin(tensor([1])).sum().backward()
        assert model.weight.grad is None
        optimizer.step()
    assert contents(emb) == {1: [-3]}


def test_a_copys_store_is_freed_with_it(kv):
    model = skt.Embedding(kv.create_sparse("emb", 1))
    gc.disable()
    try:
        twin = copy.deepcopy(model)
        twin(tensor([1])).sum().backward()
        store = weakref.ref(twin.variable.store)
        del twin
        assert store() is None
    finally:
        gc.enable()


def average_model(model):
    torch.optim.swa_utils.AveragedModel(model).update_parameters(model)


def average_parameters(model):
    for shadow, live in zip(copy.deepcopy(model).parameters(), model.parameters(), strict=True):
        shadow.data.mul_(0.9).add_(live.detach(), alpha=0.1)


def average_with_foreach(model):
    with torch.no_grad():
        torch._foreach_lerp_([*copy.deepcopy(model).parameters()], [*model.parameters()], 0.1)


@pytest.mark.parametrize("average", [average_model, average_parameters, average_with_foreach])
def test_averaging_parameters_is_an_error(build, average):
    with pytest.raises(skv.ArgumentError, match="materialize"):
        average(build()[0])


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize(
    "write", [lambda x: x.mul_(2), lambda x: x.data.mul_(2), lambda x: x.detach().numpy().fill(1)]
)
def test_writing_into_an_entry_is_an_error_unless_it_is_loaded(kv, write, kept):
    module = skt.Embedding.from_pretrained(kv.create_sparse("emb", 1), [[3]])
    state = module.state_dict()
    write(state["weight"])
    changed = copy.deepcopy(state)
    if not kept:
        del state
    with pytest.raises(skv.ArgumentError, match="changed in place"):
        module(tensor([0]))
    assert module(tensor([0])).item() == 3
    state = module.state_dict()
    write(state["weight"])
    module.load_state_dict(state)
    assert module(tensor([0])) == changed["weight"]


def test_a_load_removes_newer_rows_and_creates_no_needless_ones(store):
    emb = store.create_sparse("emb", 2, optimizer=skv.Adam())
    module = skt.Embedding(emb, num_embeddings=100, padding_idx=-1)
    optimizer = skt.SparseOptimizer(module)

    def step(key):
        module(tensor([key])).sum().backward()
        optimizer.step()

    step(5)
    before, states = module(torch.arange(100)), [module.state_dict(), optimizer.state_dict()]
    assert states[0]["weight"].equal(before) and states[1]["state"][0]["exp_avg"].shape == (100, 2)
    step(2**40)
    assert list(module.state_dict()) == ["keys", "rows", "seed"]
    module.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    assert module(torch.arange(100)).equal(before)
    assert sorted(contents(emb)) == [5, 99]  # The padding's zeros are not its first value.


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "spec",
    [
        {"optimizer": skv.Adam(0.1), "dtype": "bfloat16"},
        {"optimizer": skv.SGD(0.1), "admission": skv.MinCount(3), "expiry": skv.Idle(3)},
        {"optimizer": skv.RowwiseAdagrad(0.1), "admission": skv.Probability(0.5)},
        {"accessor": skv.ClickThrough(embedx_threshold=0.25, show_click_decay_rate=1)},
    ],
    ids=["half", "count", "chance", "clicks"],
)
def test_every_kind_of_variable_resumes_bit_for_bit(client, spec, order):
    def start():
        module = skt.Embedding(client.create_sparse("emb", 3, **spec))
        return module, skt.SparseOptimizer(module)

    def finish(batches):
        for number in batches:
            keys = torch.randint(40, (20,), generator=torch.Generator().manual_seed(number))
            (module(keys) - 1).square().sum().backward()
            optimizer.step()
            if "expiry" in spec:
                module.variable.shrink()
        return image(client)

    module, optimizer = start()
    finish(range(3))
    states = through_file([module.state_dict(), optimizer.state_dict()])
    uninterrupted = finish(range(3, 6))
    client.drop("emb")
    module, optimizer = start()
    for part, state in list(zip([module, optimizer], states, strict=True))[::order]:
        part.load_state_dict(state)
    assert finish(range(3, 6)) == uninterrupted


@pytest.mark.parametrize(
    ("state", "phrase"),
    [
        ({}, "Missing key.*weight"),
        ({"keys": tensor([1])}, "Missing key.*rows"),
        ({"weight": torch.ones(2, 1)}, "size mismatch"),
        ({"weight": torch.ones(1, 2)}, "size mismatch"),
        ({"weight": torch.ones(1, 1, device="meta")}, "has values"),
        ({"weight": tensor([[torch.nan]])}, "key 0 has nan"),
        ({"keys": tensor([1, 1]), "rows": torch.ones(2, 1)}, "no key repeats"),
        ({"keys": tensor([1.0]), "rows": torch.ones(1, 1)}, "integers"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(kv, state, phrase):
    module = skt.Embedding.from_pretrained(kv.create_sparse("emb", 1), [[3]])
    with pytest.raises((RuntimeError, skv.ArgumentError), match=phrase):
        module.load_state_dict(state)
    assert contents(module.variable) == {0: [3]}


def test_the_state_of_another_optimizer_is_refused(kv):
    adam, adagrad = (
        skt.SparseOptimizer(skt.Embedding(kv.create_sparse(repr(rule), 1, optimizer=rule)))
        for rule in (skv.Adam(), skv.Adagrad())
    )
    with pytest.raises(skv.ArgumentError, match=r"keeps \['sum'\], and the state has \['exp_avg'"):
        adagrad.load_state_dict(adam.state_dict())
    assert adagrad.param_groups[0]["lr"] == skv.Adagrad().lr
    assert kv[repr(skv.Adagrad())].spec.optimizer == skv.Adagrad()


def test_loading_a_state_restores_the_settings_of_its_time(kv, tmp_path):
    emb = kv.create_sparse("emb", 1, optimizer=skv.SGD(1, momentum=0.5))
    optimizer = skt.SparseOptimizer(skt.Embedding(emb))
    emb.configure(optimizer=skv.SGD(1, momentum=0.5, weight_decay=0.25))
    optimizer.param_groups[0]["momentum"] = 0.75  # As a scheduler does, for the next step.
    skt.save_checkpoint(kv, tmp_path, optimizer.state_dict())
    optimizer.step()
    optimizer.load_state_dict(skt.load_checkpoint(kv, tmp_path))
    optimizer.step()
    assert emb.spec.optimizer == skv.SGD(1, momentum=0.75, weight_decay=0.25)


def test_states_of_0_1_0_load_and_leave_the_rows(kv):
    emb = kv.create_sparse("emb", 1, **PLAIN_SGD)
    model = nn.ModuleList([skt.Embedding(emb), skt.EmbeddingBagCollection({"a": emb})])
    dense = torch.optim.Adam(model.append(nn.Linear(1, 1)).parameters())
    old = nn.ModuleList([nn.Identity(), nn.Identity(), nn.Linear(1, 1)])
    with pytest.warns(UserWarning, match="no rows, and neither has this state"):
        model.load_state_dict(old.state_dict())
    emb.push([1], [1])
    model.load_state_dict(through_file(old.state_dict()))
    dense.load_state_dict(torch.optim.Adam(old.parameters(), lr=7).state_dict())
    sparse = skt.SparseOptimizer(model)
    groups = [{"name": "emb", "lr": 5, "params": [0]}]
    sparse.load_state_dict({"state": {0: {"step": 1, "spec": {}}}, "param_groups": groups})
    with pytest.warns(UserWarning, match="load_checkpoint"):
        sparse.load_state_dict({"state": {0: {"step": 0, "spec": {}}}, "param_groups": groups})
    assert (sparse.param_groups[0]["lr"], dense.param_groups[0]["lr"]) == (5, 7)
    assert contents(emb) == {1: [-1]} and model[2].weight.equal(old[2].weight)


def test_a_read_only_store_takes_the_state_that_it_has(kv, tmp_path):
    module = skt.Embedding.from_pretrained(kv.create_sparse("emb", 1), [[3]], keys=[9])
    kv.save_all(tmp_path, weights_only=True)
    with skv.open(tmp_path) as served:
        skt.Embedding(served["emb"]).load_state_dict(module.state_dict())
        with pytest.raises(skv.Error, match="read-only"):
            skt.Embedding(served["emb"]).load_state_dict({"weight": torch.ones(1, 1)})


def test_a_state_taken_and_loaded_in_a_cached_pass(kv):
    module = skt.Embedding(kv.create_sparse("emb", 1, **PLAIN_SGD))
    optimizer, states = skt.SparseOptimizer(module), []
    for _ in skt.PassCache(module).passes([0], lambda _: [1]):
        for _ in range(2):
            module(tensor([1])).sum().backward()
            optimizer.step()
            states.append(module.state_dict())
        module.load_state_dict(states[0])
        assert module(tensor([1])) == -1
    assert [state["rows"].item() for state in states] == [-1, -2]
    assert contents(module.variable) == {1: [-1]}


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setenv("SPARSEKV_STATE_DICT_LIMIT", "64KiB")


def test_ten_times_the_limit_checkpoints_without_passing_through_the_trainer(
    client, small_limit, monkeypatch
):
    emb = client.create_sparse("emb", 16, optimizer=skv.Adam())
    emb.push(range(10_240), np.ones((10_240, 16)))
    module = skt.Embedding(emb)
    optimizer, before = skt.SparseOptimizer(module), image(client)
    calls = set()

    class Watching:
        def __getattr__(self, name):
            calls.add(name)
            return getattr(client._native, name)

    def watched(action):
        with monkeypatch.context() as patch:
            patch.setattr(client._rows, "_native", Watching())
            action()

    def save():
        state = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
        skt.save_checkpoint(client, "ckpt", state)

    def load():
        state = skt.load_checkpoint(client, "ckpt")
        module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    watched(save)
    emb.push([1], np.ones((1, 16)))
    watched(load)
    assert calls == {"stats"} and image(client) == before


def test_above_the_limit_entries_hold_no_rows(kv, small_limit):
    modules = [
        skt.Embedding.from_pretrained(kv.create_sparse(name, 16), torch.ones(600, 16), False)
        for name in "ab"
    ]
    assert type(modules[1].state_dict()["weight"]) is torch.Tensor
    model = nn.ModuleList(modules)
    optimizer = skt.SparseOptimizer(model)
    state = {name: entry.detach().to("cpu") for name, entry in model.state_dict().items()}
    model.load_state_dict(state)
    optimizer.load_state_dict(optimizer.state_dict())
    for refused in (through_file, through_safetensors, copy.deepcopy, lambda s: s["1.weight"] + 1):
        with pytest.raises(skv.ArgumentError, match="save_checkpoint"):
            refused(state)
    for refused in copy.deepcopy, lambda _: through_file(optimizer.state_dict()):
        with pytest.raises(skv.ArgumentError, match="save_checkpoint"):
            refused(model)
    with pytest.raises(skv.ArgumentError, match='refers to "b"'):
        modules[0].load_state_dict({"weight": state["1.weight"]})
    kv["b"].assign([1], np.zeros((1, 16)))
    with pytest.raises(skv.ArgumentError, match="has changed since"):
        model.load_state_dict(state)


def test_a_checkpoint_has_each_row_once_and_restores_everything(build, tmp_path):
    model, optimizer = build()
    train(model, optimizer, range(2))
    directory = tmp_path / "ckpt"
    skt.save_checkpoint(build.store, directory, [model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, range(2, 4))
    uninterrupted = outputs(model)

    [attachment] = directory.glob("attachment-*")
    with pytest.raises(skv.ArgumentError, match="read it with load_checkpoint"):
        model.bag.load_state_dict(
            {k[4:]: v for k, v in torch.load(attachment)[0].items() if k.startswith("bag.")}
        )
    states = skt.load_checkpoint(build.store, directory)
    model.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    train(model, optimizer, range(2, 4))
    assert outputs(model).equal(uninterrupted)
    with pytest.raises(skv.ArgumentError, match="has changed since"):
        model.load_state_dict(states[0])


def test_a_checkpoint_keeps_the_rows_of_an_earlier_state(kv, tmp_path):
    module = skt.Embedding.from_pretrained(kv.create_sparse("emb", 1), [[3]])
    best = copy.deepcopy(module.state_dict())
    module.variable.add([0], [1])
    skt.save_checkpoint(kv, tmp_path, {"model": best})
    assert skt.check_save(module, tmp_path) == []
    module.load_state_dict(skt.load_checkpoint(kv, tmp_path)["model"])
    assert contents(module.variable) == {0: [3]}


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
def test_ranks_load_once_and_together(client, mode):
    emb = client.create_sparse("emb", 1, **PLAIN_SGD)
    slow_rank_may_load = threading.Event()

    def work(rank):
        with skv.Communicator(client, mode, rank=rank, world_size=2) as communicator:
            module = skt.Embedding(communicator["emb"])
            optimizer = skt.SparseOptimizer(module)
            module(tensor([0])).sum().backward()
            optimizer.step()
            slow_rank_may_load.wait() if rank else slow_rank_may_load.set()
            module.load_state_dict({"weight": tensor([[10.0 + rank]])})
            seen = module(tensor([0])).item()
            with pytest.raises(skv.Error, match="key 0 has inf"):
                module.load_state_dict({"weight": tensor([[torch.inf]])})
            if rank == 0:
                with pytest.raises(skv.Error, match="every rank must load"):
                    module.load_state_dict({"weight": tensor([[0.0]])})
            else:
                communicator.barrier()
            return seen

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [10, 10]
    assert contents(emb) == {0: [10]}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_eight_ranks_load_a_checkpoint_once(client, mode, monkeypatch):
    emb = client.create_sparse("emb", 1, **PLAIN_SGD)
    emb.assign([0], [100])
    # The state is larger than one piece of a collective.
    skt.save_checkpoint(client, "ckpt", {"dense": torch.arange(200_000)})
    emb.assign([0], [0])
    loads, load_all = [], skv.Store.load_all
    monkeypatch.setattr(skv.Store, "load_all", lambda *a: loads.append(a[1]) or load_all(*a))

    def work(rank):
        with skv.Communicator(client, mode, rank=rank, world_size=8) as communicator:
            with pytest.raises(skv.FileError, match="no save at"):
                skt.load_checkpoint(communicator, "absent")
            state = skt.load_checkpoint(communicator, "ckpt")
            communicator["emb"].push([0], [1])
            communicator.step()
            return state["dense"].equal(torch.arange(200_000))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert loads == ["absent", "ckpt"]
    assert contents(emb) == {0: [99 if mode == "sync" else 92]}
