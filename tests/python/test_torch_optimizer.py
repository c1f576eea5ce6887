"""SparseOptimizer with schedulers, clipping, GradScaler, checkpoints and DDP."""

import sys
import textwrap

import pytest
import torch
from torch import nn, tensor
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, contents, run


@pytest.fixture
def emb(kv):
    return kv.create_sparse("emb", 1, **PLAIN_SGD)


def steps_of(variable):
    return variable.store.stats().variables[variable.name].steps


def model_pair(kv):
    """A model of PyTorch's and one of ours, alike, each with its optimizers."""
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.EmbeddingBag(10, 4), nn.Linear(4, 1))
    variable = kv.create_sparse("emb", 4, optimizer=skv.SGD(0.5))
    bag = skt.EmbeddingBag.from_pretrained(variable, theirs[0].weight, freeze=False)
    ours = nn.Sequential(bag, nn.Linear(4, 1))
    ours[1].load_state_dict(theirs[1].state_dict())
    return [
        (theirs, [torch.optim.SGD(part.parameters(), 0.5) for part in theirs]),
        (ours, [skt.SparseOptimizer(ours), torch.optim.SGD(ours.parameters(), 0.5)]),
    ]


def batch(number):
    return torch.randint(10, (6, 3), generator=torch.Generator().manual_seed(number))


def assert_alike(kv, pair):
    assert_close(tensor(kv["emb"].pull(range(10))), pair[0][0][0].weight.detach())
    assert_close(pair[1][0][1].state_dict(), pair[0][0][1].state_dict())


def test_lookups_through_two_modules_make_one_step(kv):
    emb = kv.create_sparse("emb", 1, optimizer=skv.Adagrad(0.1), initializer=skv.Constant(0))
    model = nn.ModuleList([skt.Embedding(emb), skt.Embedding(kv["emb"])])
    optimizer = skt.SparseOptimizer(model)
    (model[0](tensor([1, 2])).sum() + 3 * model[1](tensor([2, 3, 4])).sum()).backward()
    optimizer.step()
    optimizer.step()
    assert (len(optimizer.param_groups), steps_of(emb)) == (1, 1)
    assert emb.pull([1, 2, 3], columns=["sum"])["sum"].tolist() == [[1], [16], [9]]
    assert emb.pull(2) == pytest.approx(-0.1)


def test_separate_models_keep_their_gradients_apart(emb):
    models = [skt.Embedding(emb), skt.Embedding(emb)]
    optimizers = [skt.SparseOptimizer(model) for model in models]
    for key, model in enumerate(models):
        model(tensor([key])).sum().backward()
    optimizers[1].zero_grad()
    optimizers[0].parameters()[0].grad /= 4
    optimizers[0].step()
    assert contents(emb) == {0: [-0.25]}


def test_asking_for_another_gradient_trains_nothing(emb):
    bag, weights = skt.EmbeddingBag(emb, "sum"), torch.ones(1, 1, requires_grad=True)
    optimizer = skt.SparseOptimizer(bag)
    torch.autograd.grad(bag(tensor([[1]]), per_sample_weights=weights).sum(), weights)
    optimizer.step()
    assert len(emb) == 0


def test_gradients_accumulate_until_a_step_or_zero_grad(emb):
    module = skt.Embedding(emb)
    optimizer = skt.SparseOptimizer(module)
    module(tensor([9])).sum().backward()
    optimizer.zero_grad()
    for number in range(200):
        module(tensor([number % 2])).sum().backward()
    assert optimizer.step(lambda: "the loss") == "the loss"
    assert (contents(emb), steps_of(emb)) == ({0: [-100], 1: [-100]}, 1)


def test_backward_without_an_optimizer_warns_once_and_keeps_nothing(emb):
    module = skt.Embedding(emb)
    with pytest.warns(UserWarning, match='"emb".*SparseOptimizer') as caught:
        for key in range(100):
            module(tensor([key])).sum().backward()
    skt.SparseOptimizer(module).step()
    assert (len(caught), len(emb)) == (1, 0)


def test_it_says_what_it_needs(emb):
    with pytest.raises(TypeError, match="not its parameters"):
        skt.SparseOptimizer(nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match="no Embedding"):
        skt.SparseOptimizer(nn.Embedding(1, 1))


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.01, norm_type="inf"),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 0.01),
    ],
)
def test_clipping_under_autocast_and_a_scaler(kv, clip):
    pair = model_pair(kv)
    for model, optimizers in pair:
        scaler = torch.amp.GradScaler("cpu", init_scale=128)
        parameters = [p for each in optimizers for p in each.param_groups[0]["params"]]
        for number in range(5):
            for part in (number, 100 + number):
                with torch.autocast("cpu", torch.float16):
                    loss = model(batch(part)).square().mean()
                scaler.scale(loss).backward()
            for each in optimizers:
                scaler.unscale_(each)
            clip(parameters)
            for each in optimizers:
                scaler.step(each)
                each.zero_grad()
            scaler.update()
    assert steps_of(kv["emb"]) == 5
    assert_alike(kv, pair)


def test_an_overflow_skips_one_step_and_lowers_the_scale(emb):
    module = skt.Embedding(emb)
    optimizer = skt.SparseOptimizer(module)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for factor in (1, torch.inf, 1):
        scaler.scale(factor * module(tensor([1])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (contents(emb), scaler.get_scale()) == ({1: [-2]}, 4)

    (torch.inf * module(tensor([1])).sum()).backward()
    with pytest.raises(ValueError, match="key 1"):
        optimizer.step()


def test_a_schedule_that_warms_up_from_zero(emb):
    module = skt.Embedding(emb)
    optimizer = skt.SparseOptimizer(module)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    seen = []
    for _ in range(4):
        module(tensor([1])).sum().backward()
        optimizer.step()
        schedule.step()
        seen.append(emb.pull(1).item())
    assert seen == [0, -0.5, -1.5, -3]


def test_the_rate_follows_configure_unless_it_was_set(emb):
    module = skt.Embedding(emb)
    optimizer = skt.SparseOptimizer(module)
    emb.configure(optimizer=skv.SGD(10))
    for _ in range(2):
        module(tensor([1])).sum().backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 100
    assert contents(emb) == {1: [-110]}


def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    def train(batches, resume=False):
        with skv.LargeScaleKV() as kv:
            torch.manual_seed(resume)
            emb = kv.create_sparse("emb", 4, optimizer=skv.Adam(0.1))
            model = nn.Sequential(skt.EmbeddingBag(emb), nn.Linear(4, 1))
            sparse, dense = skt.SparseOptimizer(model), torch.optim.Adam(model.parameters())
            schedule = torch.optim.lr_scheduler.ExponentialLR(sparse, 0.9)
            parts = {"model": model, "sparse": sparse, "dense": dense, "schedule": schedule}
            if resume:
                for name, state in skt.load_checkpoint(kv, tmp_path).items():
                    parts[name].load_state_dict(state)
            for number in batches:
                model(batch(number)).square().mean().backward()
                for each in (sparse, dense, schedule):
                    each.step()
                dense.zero_grad()
            skt.save_checkpoint(kv, tmp_path, {k: part.state_dict() for k, part in parts.items()})
            return contents(emb), model[1].weight.tolist()

    whole = train(range(10))
    assert train(range(5)) != whole
    assert train(range(5, 10), resume=True) == whole


def test_a_checkpoint_that_cannot_be_read_says_why(emb, tmp_path):
    emb.store.save_all(tmp_path)
    with pytest.raises(OSError, match="save_checkpoint"):
        skt.load_checkpoint(emb.store, tmp_path)
    with pytest.warns(UserWarning, match="allow_pickle=True"):
        skt.save_checkpoint(emb.store, tmp_path, {"path": tmp_path})
    with pytest.raises(skv.FileError, match="allow_pickle=True"):
        skt.load_checkpoint(emb.store, tmp_path)
    assert skt.load_checkpoint(emb.store, tmp_path, allow_pickle=True) == {"path": tmp_path}


def test_under_ddp_an_overflow_on_one_rank_skips_the_step_on_all(servers, client, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        textwrap.dedent("""
        import sys, torch, torch.distributed as dist, sparsekv as skv, sparsekv.torch as skt

        def train(rank):
            dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
            emb = skv.connect(sys.argv[1])["emb"]
            model = torch.nn.Sequential(skt.Embedding(emb), torch.nn.Linear(1, 1))
            torch.nn.init.ones_(model[1].weight)
            factors = iter([1, torch.inf if rank == 1 else 1, 1])
            def spoil(module, keys, rows):
                rows.register_hook(lambda grad: grad * next(factors))
            model[0].register_forward_hook(spoil)
            model = torch.nn.parallel.DistributedDataParallel(model)
            sparse, scaler = skt.SparseOptimizer(model), torch.amp.GradScaler("cpu", init_scale=8)
            for _ in range(3):
                scaler.scale(model(torch.tensor([rank])).sum()).backward()
                scaler.step(sparse)
                scaler.update()
            assert scaler.get_scale() == 4
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
        """)
    )
    emb = client.create_sparse("emb", 1, **PLAIN_SGD)
    run([sys.executable, script, servers.addresses, tmp_path / "rendezvous"])
    assert contents(emb) == {0: [-2], 1: [-2]}
