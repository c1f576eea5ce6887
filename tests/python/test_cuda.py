"""Models and pass caches on a GPU, against the plain model there. Skipped without one."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, contents, run_python
from twins import (
    ADAGRAD,
    DIM,
    EVERY_KEY,
    ROWS,
    Model,
    Plain,
    WithModules,
    adagrad,
    assert_like_plain,
    loss_of,
    outputs,
    train,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with CUDA"),
    # PyTorch gives advice in warnings.
    pytest.mark.filterwarnings(
        "ignore:TensorFloat32", "ignore:Sparse invariant", "ignore:The CUDA Graph is empty"
    ),
]

GPU = "cuda:0"


def on_gpu(build, **options):
    with torch.device(GPU):
        model, optimizer = build(**options)
    return model.to(GPU), optimizer


def keep_the_gpu_busy():
    """Queues about 50 ms of work on the current stream, which shows up any missing wait."""
    torch.cuda._sleep(100_000_000)


@pytest.mark.parametrize("foreach", [False, True])
def test_training_with_clipping(build, foreach):
    def program(build):
        model, optimizer = on_gpu(build)
        norms = []
        for number in range(4):
            optimizer.zero_grad()
            loss_of(model, number).backward()
            keep_the_gpu_busy()
            norms.append(clip_grad_norm_(model.parameters(), 0.3, foreach=foreach).item())
            clip_grad_value_(model.parameters(), 0.1, foreach=foreach)
            optimizer.step()
        return norms, outputs(model)

    assert_like_plain(program, build)


def test_clipping_by_hand(build):
    def program(build):
        model, optimizer = on_gpu(build)
        loss_of(model, 0).backward()
        norm = sum(each.grad.norm() ** 2 for each in model.parameters()).sqrt().item()
        for each in model.parameters():
            each.grad.mul_(0.1 / norm)
        optimizer.step()
        return norm, outputs(model)

    assert_like_plain(program, build)


def test_a_model_that_moves_in_the_middle_of_training(build):
    def program(build):
        model, optimizer = build(make=lambda p: torch.optim.SGD(p, 0.1), rule=skv.SGD(0.1))
        for device in "cpu", GPU, "cpu":
            train(model.to(device), optimizer, range(2))
        return outputs(model)

    assert_like_plain(program, build)


@pytest.mark.parametrize("module_device", ["cpu", GPU])
@pytest.mark.parametrize("keys_device", ["cpu", GPU])
@pytest.mark.parametrize("how", ["eager", "cached", "compiled"])
def test_bags_with_weights_that_are_trained(store, module_device, keys_device, how):
    if how == "cached" and module_device == keys_device == "cpu":
        module_device = GPU
    plain = nn.EmbeddingBag(ROWS, DIM, mode="sum", padding_idx=1)
    variable = store.create_sparse("emb", DIM, optimizer=skv.SGD(0.1))
    ours = skt.EmbeddingBag.from_pretrained(
        variable, plain.weight, False, mode="sum", padding_idx=1
    ).to(module_device)
    keys, offsets = torch.tensor([3, 1, 3, 7, 9]), torch.tensor([0, 3, 3])

    def step(module, optimizer, device):
        weights = torch.linspace(1, 2, 5, device=device, requires_grad=True)
        output = module(keys.to(device), offsets.to(device), weights)
        output.square().sum().backward()
        optimizer.step()
        return output, weights.grad

    expected = step(plain, torch.optim.SGD(plain.parameters(), 0.1), "cpu")
    run = torch.compile(ours, fullgraph=True) if how == "compiled" else ours
    for _ in skt.PassCache(ours, GPU).passes([keys], list) if how == "cached" else [keys]:
        result = step(run, skt.SparseOptimizer(ours), keys_device)
    assert result[0].is_cuda == (GPU in (module_device, keys_device))
    assert_close(result, expected, check_device=False)
    assert_close(torch.from_numpy(variable.pull(range(ROWS))), plain.weight.detach())


@pytest.mark.parametrize("cached", [False, True])
def test_a_grad_scaler_skips_the_same_steps(kv, cached):
    def program(build):
        model, optimizer = on_gpu(build)
        scaler = torch.amp.GradScaler(init_scale=2.0**20, growth_interval=3)
        passes, scales = [range(12)], []
        if cached and not isinstance(build, Plain):
            passes = skt.PassCache(model, GPU).passes(passes, lambda _: EVERY_KEY)
        for numbers in passes:
            for number in numbers:
                optimizer.zero_grad()
                with torch.autocast("cuda"):
                    loss = loss_of(model, number)
                scaler.scale(loss).backward()
                keep_the_gpu_busy()
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 1)
                scaler.step(optimizer)
                scaler.update()
                scales.append(scaler.get_scale())
        return scales, outputs(model)

    scales, trained = program(WithModules(kv, sized=False))
    assert scales[0] < 2.0**20 and max(scales[6:]) > min(scales), "both skips and steps"
    assert_close((scales, trained), program(Plain()), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_reads_fresh_rows(build, mode):
    """The mode "reduce-overhead" replays CUDA graphs, which must leave the lookups out."""

    def program(build):
        model, optimizer = on_gpu(build)
        torch.compiler.reset()
        train(torch.compile(model, fullgraph=True, mode=mode), optimizer, range(6))
        return outputs(model)

    assert_like_plain(program, build)


@pytest.mark.parametrize("keys_device", ["cpu", GPU])
def test_a_lookup_cannot_be_captured_in_a_cuda_graph(keys_device):
    """A replay would give the rows as they were at the capture."""
    code = """
        import sys, torch, sparsekv as skv, sparsekv.torch as skt
        module = skt.Embedding(skv.LargeScaleKV().create_sparse("emb", 4)).cuda()
        keys = torch.tensor([1], device=sys.argv[1])
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            module(keys)
    """
    assert "capture" in run_python(code, keys_device, status=1).stderr


def test_a_state_that_is_loaded_onto_the_gpu_resumes(build, tmp_path):
    def program(build):
        model, optimizer = on_gpu(build)
        train(model, optimizer, range(3))
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "state.pt")
        model, optimizer = on_gpu(build, seed=1)
        states = torch.load(tmp_path / "state.pt", map_location=GPU)
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        train(model, optimizer, range(3, 6))
        return outputs(model)

    assert_like_plain(program, build)


def test_copies_stay_on_the_gpu(build):
    model, optimizer = on_gpu(build)
    train(model, optimizer, range(2))
    for each in copy.deepcopy(model), skt.share(model), skt.materialize(model):
        assert all(parameter.is_cuda for parameter in each.parameters())
        assert_close(outputs(each), outputs(model))


def test_ddp_over_nccl(kv, tmp_path):
    def program(build):
        model, optimizer = on_gpu(build)
        train(nn.parallel.DistributedDataParallel(model, [0]), optimizer, range(3))
        return outputs(model)

    torch.distributed.init_process_group(
        "nccl", (tmp_path / "ranks").as_uri(), rank=0, world_size=1
    )
    try:
        assert_like_plain(program, WithModules(kv, sized=False))
    finally:
        torch.distributed.destroy_process_group()


def test_two_distributed_ranks_clip_by_their_mean(kv):
    plain = Model().to(GPU)
    models = [copy.deepcopy(plain) for _ in range(2)]

    def steps(model, optimizer, ranks):
        for number in range(3):
            optimizer.zero_grad()
            (sum(loss_of(model, 2 * number + rank) for rank in ranks) / len(ranks)).backward()
            clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
        return outputs(model)

    def work(rank):
        model = models[rank]
        _, optimizer = skt.distribute(
            model, adagrad(model.parameters()), kv, rank=rank, world_size=2
        )
        try:
            return steps(model, optimizer, [rank])
        finally:
            optimizer.close()

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, range(2)))
    assert_close(results, [steps(plain, adagrad(plain.parameters()), [0, 1])] * 2)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        skv.SGD(0.1, 0.9, 0.1, 0.01, weight_bounds=(-0.5, 0.5)),
        skv.Adagrad(**ADAGRAD),
        skv.RowwiseAdagrad(**ADAGRAD),
        skv.Adam(0.01, eps=1e-3),
        skv.AdamW(0.01, eps=1e-3),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_a_pass_cache_matches_direct_training(client, rule, compiled):
    results = []
    for cached in False, True:
        model, optimizer = on_gpu(WithModules(client, sized=False), rule=rule)
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        passes = [range(first, first + 3) for first in (0, 3, 6)]
        if cached:
            passes = skt.PassCache(model, "cuda").passes(passes, lambda _: EVERY_KEY.to(GPU))
        for numbers in passes:
            for number in numbers:
                optimizer.zero_grad()
                loss_of(run, number).backward()
                clip_grad_norm_(model.parameters(), 0.3)
                optimizer.step()
        variable = model.bag.variable
        stats = client.stats().variables[variable.name]
        columns = variable.pull(range(ROWS), columns=list(stats.columns))
        results.append((stats.steps, columns, outputs(model)))
    assert_close(*results, atol=1e-5, rtol=0)


def test_a_save_from_another_thread_waits_for_the_trainers_stream(kv, tmp_path, monkeypatch):
    emb = kv.create_sparse("emb", 1, **PLAIN_SGD)
    module = skt.Embedding(emb).to(GPU)
    optimizer, where = skt.SparseOptimizer(module), torch.where

    def slow_where(*arguments):
        keep_the_gpu_busy()
        return where(*arguments)

    with torch.cuda.stream(torch.cuda.Stream()):
        for keys in skt.PassCache(module, GPU).passes([torch.tensor([1, 2])], list):
            for steps in 1, 2, 3:
                module(keys).sum().backward()
                with monkeypatch.context() as patch:
                    patch.setattr(torch, "where", slow_where)
                    optimizer.step()
                saver = threading.Thread(target=kv.save_all, args=[tmp_path / "save"])
                saver.start()
                saver.join()
                assert contents(emb) == {1: [-steps], 2: [-steps]}


def test_the_stores_own_calls_take_tensors_on_the_gpu(store):
    emb = store.create_sparse("emb", 1, **PLAIN_SGD)
    keys = torch.tensor([1, 2], device=GPU)
    emb.push(keys, torch.ones(2, 1, device=GPU, dtype=torch.bfloat16))
    emb.prefetch(keys)
    assert emb.pull(keys).tolist() == [[-1], [-1]]
