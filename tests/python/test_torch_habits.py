"""What programs do with parameters and gradients, against the plain model."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, ROOT, contents, run
from twins import (
    EVERY_KEY,
    ROWS,
    Model,
    Plain,
    adagrad,
    assert_like_plain,
    loss_of,
    outputs,
    train,
)


def set_to_none(model):
    for parameter in model.parameters():
        parameter.grad = None


def zero_data(model):
    for parameter in model.parameters():
        parameter.grad.data.zero_()


def halve(model):
    for parameter in model.parameters():
        parameter.grad = parameter.grad / 2


def halve_data(model):
    for parameter in model.parameters():
        parameter.grad.data = parameter.grad.data / 2


def drop_large_values(model):
    for parameter in model.parameters():
        parameter.grad[parameter.grad.abs() > 0.1] = 0


def clip_by_hand(model):
    norm = sum(parameter.grad.detach().norm() ** 2 for parameter in model.parameters()).sqrt()
    for parameter in model.parameters():
        parameter.grad.mul_(0.1 / norm)
    return norm


def clip_with_total_norm(model):
    norm = get_total_norm([parameter.grad for parameter in model.parameters()])
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
    return norm


BETWEEN_BACKWARD_AND_STEP = [
    lambda model: model.zero_grad(),
    lambda model: model.zero_grad(set_to_none=False),
    lambda model: model.tower.zero_grad(),
    set_to_none,
    zero_data,
    halve,
    halve_data,
    drop_large_values,
    clip_by_hand,
    clip_with_total_norm,
    lambda model: clip_grad_norm_(model.parameters(), 0.1),
    lambda model: clip_grad_norm_(model.parameters(), 0.1, "inf", foreach=True),
    lambda model: [clip_grad_norm_(model.tower.parameters(), limit) for limit in (0.1, 0.05)],
    lambda model: clip_grad_value_(model.parameters(), 0.01),
    lambda model: clip_grad_value_(model.parameters(), 0.01, foreach=True),
]


def test_changing_gradients_before_the_step(build):
    def program(build):
        model, optimizer = build()
        results = []
        for number, change in enumerate(BETWEEN_BACKWARD_AND_STEP):
            optimizer.zero_grad()
            assert all(parameter.grad is None for parameter in model.parameters())
            loss_of(model, number).backward()
            results.append(change(model))
            optimizer.step()
            results.append(outputs(model))
        return results

    assert_like_plain(program, build)


@pytest.mark.parametrize("foreach", [None, False, True])
def test_a_table_that_is_named_twice_is_clipped_once(kv, foreach):
    emb = kv.create_sparse("emb", 1, **PLAIN_SGD)
    model = nn.ModuleList([skt.Embedding(emb), skt.Embedding(emb)])
    sparse = skt.SparseOptimizer(model)
    (3 * model[0](tensor([1])) + 4 * model[1](tensor([2]))).sum().backward()
    for limit, norm in (2.5, 5), (1.25, 2.5):
        named = [*model.parameters(), *sparse.parameters()]
        assert clip_grad_norm_(named, limit, foreach=foreach).item() == pytest.approx(norm)
    for parameter in model.parameters():
        parameter.grad /= 2
    sparse.step()
    assert emb.pull([1, 2]).ravel().tolist() == pytest.approx([-0.375, -0.5])


def set_flags(module, value):
    for parameter in module.parameters():
        parameter.requires_grad = value


@pytest.mark.parametrize("switch", [nn.Module.requires_grad_, set_flags])
def test_freezing_a_parent(build, switch):
    def program(build):
        model, optimizer = build()
        results = []
        for trained in False, True:
            switch(model.tower, trained)
            train(model, optimizer, range(3))
            results += [outputs(model), [each.requires_grad for each in model.parameters()]]
        return results

    assert_like_plain(program, build)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_for_only_some_parameters(build, compiled):
    def program(build):
        model, optimizer = build()
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        torch.autograd.grad(loss_of(run, 0), model.tower[1].weight)
        loss_of(run, 1).backward(inputs=[*model.tower.parameters()])
        optimizer.step()
        return outputs(model)

    assert_like_plain(program, build)


def test_a_table_looks_like_a_parameter(build):
    model, plain = build()[0].double(), Model().double()
    assert [name for name, _ in model.named_parameters()] == [*dict(plain.named_parameters())]
    ours, theirs = model.tower[0], plain.tower[0]
    assert isinstance(ours.weight, nn.Parameter) and not ours.freeze
    for name in "device", "dtype", "requires_grad", "ndim", "is_leaf", "grad", "is_cuda":
        assert getattr(ours.weight, name) == getattr(theirs.weight, name)
    assert (ours.embedding_dim, ours.weight.size(1), ours.padding_idx) == (4, 4, 1)
    assert ours.weight.new_zeros(2).dtype == torch.ones(1).to(ours.weight).dtype == torch.float64
    assert ours.variable.name in f"{ours.weight} {model}"
    if ours.num_embeddings is not None:
        assert (ours.num_embeddings, ours.weight.shape) == (ROWS, theirs.weight.shape)
        assert [p.numel() for p in model.parameters()] == [p.numel() for p in plain.parameters()]
        for each in model, plain:
            loss_of(each, 0).backward()
        assert_close(ours.weight.grad.to_dense().double(), theirs.weight.grad)


def assign_data(module):
    module.weight.data = torch.ones(3, 1)


def assign_weight(module):
    module.weight = nn.Parameter(torch.ones(3, 1))


def tie_a_layer(module):
    layer = nn.Linear(1, 3)
    layer.weight = module.weight
    layer(torch.ones(1))


@pytest.mark.parametrize(
    "use",
    [
        lambda module: module.weight[0],
        lambda module: module.weight.norm(),
        lambda module: module.weight.detach().numpy(),
        lambda module: module.weight.data.copy_(torch.ones(3, 1)),
        lambda module: torch.ones(3, 1).copy_(module.weight),
        lambda module: torch.ones(1, 1) @ module.weight.T,
        lambda module: nn.init.normal_(module.weight),
        lambda module: nn.utils.parameters_to_vector(module.parameters()),
        lambda module: module.weight.register_hook(print),
        lambda module: torch.autograd.grad(module(tensor([0])).sum(), module.weight),
        lambda module: torch.func.functional_call(module, {"weight": torch.ones(3, 1)}, tensor(0)),
        assign_data,
        assign_weight,
        tie_a_layer,
    ],
)
def test_using_a_weights_values_says_what_to_do(kv, use):
    module = skt.Embedding.from_pretrained(kv.create_sparse("emb", 1), torch.ones(3, 1), False)
    with pytest.raises(skv.ArgumentError, match="materialize"):
        use(module)


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: weight.grad[0].zero_(),
        lambda weight: weight.grad.data.__setitem__(0, 0),
        lambda weight: weight.grad.mul_(tensor([[0.0], [1.0]])),
        lambda weight: weight.grad.norm(dim=1)[0],
        lambda weight: weight.grad.abs().mean(),
        lambda weight: setattr(weight, "grad", torch.ones(2, 1)),
    ],
)
def test_changing_the_gradient_of_a_row_by_its_place_is_an_error(kv, use):
    module = skt.Embedding(kv.create_sparse("emb", 1), num_embeddings=2)
    module(tensor([1, 0])).sum().backward()
    with pytest.raises(skv.ArgumentError, match="gradient"):
        use(module.weight)


def test_the_gradients_of_different_lookups_are_never_matched_by_place(kv):
    module = skt.Embedding(kv.create_sparse("emb", 1))
    module(tensor([1, 2])).sum().backward()
    held, kept = module.weight.grad, module.weight.grad.clone()
    module.zero_grad()
    module(tensor([3, 4])).sum().backward()
    with pytest.raises(skv.ArgumentError, match="which row is which"):
        module.weight.grad += kept
    with pytest.raises(skv.ArgumentError, match="would have no effect"):
        held.mul_(2)


def test_resetting_is_refused(kv):
    with pytest.raises(skv.ArgumentError, match="create it again"):
        skt.Embedding(kv.create_sparse("emb", 1)).reset_parameters()


def test_distribute_refuses_a_step_that_would_undo_a_change(kv):
    model = Model()
    model, optimizer = skt.distribute(model, adagrad(model.parameters()), kv)
    model.head.weight.data.clamp_(-0.01, 0.01)
    with pytest.raises(skv.ArgumentError, match=r"head\.weight was changed here"):
        optimizer.step()
    optimizer.close()


def test_tying_two_stored_weights(kv):
    one, other = (skt.Embedding(kv.create_sparse(name, 1, **PLAIN_SGD)) for name in "ab")
    other.weight = one.weight
    optimizer = skt.SparseOptimizer([one, other])
    (one(tensor([1])) + other(tensor([1]))).sum().backward()
    optimizer.step()
    assert (contents(kv["a"]), contents(kv["b"])) == ({1: [-2]}, {})


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_dense_optimizer_leaves_the_tables_alone(kv, order, named):
    model = nn.Sequential(skt.Embedding(kv.create_sparse("emb", 1, **PLAIN_SGD)), nn.Linear(1, 1))
    nn.init.ones_(model[1].weight)
    groups = [{"params": m.named_parameters() if named else m.parameters()} for m in model]
    dense = torch.optim.Adagrad(groups, lr=0)
    model(tensor([1])).sum().backward()
    with pytest.raises(skv.ArgumentError, match=r'"emb".*SparseOptimizer\(model, dense='):
        dense.step()
    for optimizer in [dense, skt.SparseOptimizer(model)][::order]:
        optimizer.step()
        optimizer.zero_grad()
    assert contents(kv["emb"]) == {1: [-1]}


def test_an_optimizer_that_is_zeroed_and_never_stepped_says_so(kv):
    module = skt.Embedding(kv.create_sparse("emb", 1))
    optimizer = skt.SparseOptimizer(module)
    with pytest.warns(UserWarning, match=r"never stepped. Call its step\(\)") as caught:
        for _ in range(20):
            optimizer.zero_grad()
            module(tensor([1])).sum().backward()
    assert len(caught) == 1


@pytest.mark.parametrize("kind", [skt.Embedding, skt.EmbeddingBag])
def test_pytorchs_own_arguments_get_advice(kind):
    with pytest.raises(TypeError, match="create_sparse"):
        kind(1000, 16)


@pytest.mark.filterwarnings("ignore:.*only on the rows in use")
@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda p: torch.optim.SGD(p, 0.1), skv.SGD(0.1)),
        (lambda p: torch.optim.AdamW(p, 0.1, eps=1e-3), skv.AdamW(0.1, eps=1e-3)),
    ],
    ids=["momentum", "betas"],
)
def test_one_cycle_and_resuming_it(build, make, rule):
    def program(build):
        states = None
        for _ in range(2):
            model, optimizer = build(make=make, rule=rule)
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
            parts = model, optimizer, schedule
            for part, state in zip(parts, states or [], strict=False):
                part.load_state_dict(state)
            for _ in range(4):
                optimizer.zero_grad()
                # Every row is in use, so that momentum moves the same rows as in PyTorch.
                model(EVERY_KEY).square().mean().backward()
                optimizer.step()
                schedule.step()
            states = [part.state_dict() for part in parts]
        return outputs(model)

    assert_like_plain(program, build)


def test_cycling_momentum_is_refused_where_ranks_step_apart(kv):
    kv.create_sparse("emb", 1, optimizer=skv.Adam())
    with skv.Communicator(kv, "async", rank=0, world_size=2) as communicator:
        optimizer = skt.SparseOptimizer(skt.Embedding(communicator["emb"]))
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        with pytest.raises(skv.ArgumentError, match="cycle_momentum=False"):
            optimizer.step()


def test_distribute_keeps_hooks_and_earlier_references(store):
    results = []
    for distributed in False, True:
        model = Model()
        embedding, parameters = model.tower[0], [*model.parameters()]
        embedding.register_forward_hook(lambda module, keys, rows: 2 * rows)
        model.bag.register_forward_pre_hook(lambda module, keys: keys[0] // 2)
        optimizer = adagrad(parameters)
        if distributed:
            model, optimizer = skt.distribute(model, optimizer, store)
        loss_of(model, 0).backward()
        clip_grad_norm_(parameters, 0.1)
        optimizer.step()
        results.append([outputs(model), embedding(EVERY_KEY), outputs(skt.materialize(model))])
    optimizer.close()
    assert_close(*results)


@pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
def test_distribute_refuses_a_hook_on_a_table(kv, hook):
    model = Model()
    getattr(model.bag.weight, hook)(print)
    with pytest.raises(skv.ArgumentError, match=r"bag\.weight has a hook"):
        skt.distribute(model, adagrad(model.parameters()), kv)


def test_distribute_leaves_the_model_alone_if_a_table_is_in_use(kv):
    model = Model()
    view = model.bag.weight[:2]
    with pytest.raises(skv.ArgumentError, match=r"bag\.weight is still in use"):
        skt.distribute(model, adagrad(model.parameters()), kv)
    assert outputs(model).equal(outputs(Model())) and view.shape == (2, 4)


def test_tables_on_the_meta_device_are_never_allocated(store):
    table = nn.Embedding(10**12, 64, padding_idx=0, device="meta")
    model = nn.Sequential(table, nn.Linear(64, 1))
    model, optimizer = skt.distribute(model, adagrad(model.parameters()), store)
    keys = torch.arange(1000) * 10**9
    rows = table(keys)
    assert not rows[0].any() and rows[1:].std().item() == pytest.approx(1, abs=0.02)
    model(keys).sum().backward()
    optimizer.step()
    assert len(table.variable) == 999 and not table(keys).equal(rows)
    assert (table.weight.shape, table.weight.device.type) == ((10**12, 64), "cpu")
    optimizer.close()

    model = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 1)).to("meta")
    with pytest.raises(skv.ArgumentError, match=r"1\.weight is on the meta device"):
        skt.distribute(model, adagrad(model.parameters()), store)


CLIPS = [
    lambda parameters: clip_grad_norm_(parameters, 0.1),
    lambda parameters: clip_grad_value_(parameters, 0.01),
]


def train_clipped(model, optimizer, shares):
    """Takes a step for each way to clip, on the mean loss of these shares of each batch."""
    results = []
    for number, clip in enumerate(CLIPS * 2):
        optimizer.zero_grad()
        (sum(loss_of(model, 2 * number + share) for share in shares) / len(shares)).backward()
        # Naming the tables twice is what the manual of 0.1.0 advised.
        tables = [each for each in model.parameters() if type(each) is not nn.Parameter]
        results.append(clip([*tables, *model.parameters()][:: 1 if number < 2 else -1]))
        optimizer.step()
    return [*results, outputs(model)]


def test_distributed_ranks_clip_as_one_process_would(client):
    models = [Model(), Model()]

    def work(rank):
        optimizer = adagrad(models[rank].parameters())
        model, optimizer = skt.distribute(models[rank], optimizer, client, rank=rank, world_size=2)
        results = train_clipped(model, optimizer, [rank])
        optimizer.close()
        return results

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, range(2)))
    assert_close(results[0], results[1], atol=0, rtol=0)
    assert_close(results[0], train_clipped(*Plain()(), [0, 1]))


def test_under_ddp_ranks_clip_alike_and_as_plain_ddp_does(servers, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        textwrap.dedent("""
        import sys, pytest, torch, torch.distributed as dist, sparsekv as skv, twins
        from torch.nn.parallel import DistributedDataParallel
        from test_torch_habits import train_clipped

        def work(rank):
            dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
            results = []
            with skv.Communicator(skv.connect(sys.argv[1]), rank=rank, world_size=2) as ranks:
                for build in twins.Plain(), twins.WithModules(ranks, sized=False):
                    model, optimizer = build()
                    parallel = DistributedDataParallel(model)
                    results.append([*train_clipped(parallel, optimizer, [rank]), model.head.weight])
                twins.loss_of(parallel, 0).backward()
                with pytest.raises(skv.ArgumentError, match="get_total_norm"):
                    model.bag.weight.grad.pow(2).flatten().sum()
            torch.save(results, f"{sys.argv[2]}.{rank}")
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
        """)
    )
    path = f"{skv.__path__[0]}/..:{ROOT}/tests/python"
    run([sys.executable, script, servers.addresses, tmp_path / "ranks"], env={"PYTHONPATH": path})
    (plain, first), (_, second) = (torch.load(tmp_path / f"ranks.{rank}") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, plain)
