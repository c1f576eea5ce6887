"""distribute and the pass cache. Pipelines and federations are in test_mail.py."""

import copy
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import sparsekv as skv
import sparsekv.torch as skt
import trainer
from support import COMMAND, ROOT, contents, editions, python_command, run


def launch(trainers, *command, **options):
    return run(
        [COMMAND, "launch", "--servers=2", f"--trainers={trainers}", "--", *command], **options
    ).stdout


def example(name, *arguments, folder="examples"):
    return [sys.executable, ROOT / folder / name, *arguments]


@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_two_ranks_in_sync_match_the_unmodified_model(tmp_path, name):
    code = """
        import os, sys, numpy as np, torch, trainer, sparsekv as skv, sparsekv.torch as skt
        rank, model = int(os.environ["RANK"]), trainer.first_model()
        model.register_buffer("own", torch.tensor([rank + 5]))
        for parameter in model.parameters():
            parameter.data += rank
        optimizer = trainer.dense_optimizer(sys.argv[1], model.parameters())
        model, optimizer = skt.distribute(model, optimizer, skv.connect())
        assert model.own == 5
        for step in range(trainer.STEPS):
            optimizer.zero_grad()
            trainer.loss_of(model, step, rank, 2).backward()
            optimizer.step()
        rows = model[0].variable.pull(range(trainer.ROWS))
        np.save(f"{sys.argv[2]}/{rank}.npy", np.concatenate([rows, model[1].weight.detach()]))
    """
    launch(2, *python_command(code, name, tmp_path), cwd=ROOT / "tests" / "python")
    errors = [
        abs(np.load(tmp_path / f"{r}.npy") - trainer.train_in_pytorch(name)).max() for r in (0, 1)
    ]
    print(f"{name}: the largest error is {max(errors):.1e}")
    assert max(errors) < 1e-5


MODES = [["sync"], ["async"], ["half_async"], ["geo"], ["geo", "--local-sparse", "user"]]


def last_number(output):
    return float(output.split()[-1])


def test_every_mode_learns_movielens(movielens):
    plain = last_number(run(example("distribute.py", movielens)).stdout)
    aucs = {
        " ".join(m): last_number(launch(2, *example("distribute.py", movielens, "--mode", *m)))
        for m in MODES
    }
    print(plain, aucs)
    assert plain > 0.77 and all(abs(auc - plain) < 0.01 for auc in aucs.values())


def write_ratings(path, users):
    rng = random.Random(0)
    pairs = [(rng.choice(users), rng.randrange(50)) for _ in range(4000)]
    path.write_text(
        "user,film,stars\n" + "".join(f"{u},{f},{3 + (u % 3 + f % 3 > 2)}\n" for u, f in pairs)
    )
    return path


def programs_in(folder):
    names = "distribute.py", "pipeline.py", "federated.py", "ratings.py"
    return tuple((folder / name).read_text() for name in names)


@pytest.mark.parametrize("folder", editions("examples", programs_in))
def test_the_examples_learn(folder, tmp_path):
    def launched(trainers, *command):
        return launch(trainers, *example(*command, folder=folder))

    files = [write_ratings(tmp_path / f"{i}.csv", range(20 * i, 20 * i + 20)) for i in range(2)]
    assert last_number(launched(2, "distribute.py", files[0], "--mode", *MODES[-1])) > 0.9
    assert "15 micro-batches" in launched(3, "pipeline.py", files[0])
    output = launched(3, "federated.py", *files, "--silent", 1, "--deadline", 2)
    assert "round 1: averaged the clients [0, 1]" in output and last_number(output) > 0.8


def test_a_federation_beats_each_client_alone(movielens, tmp_path):
    with open(movielens) as file:
        header, *lines = file
    files = [tmp_path / f"{i}.csv" for i in range(3)]
    for i, file in enumerate(files):
        file.write_text(header + "".join(x for x in lines if int(x.split(",")[0]) % 3 == i))
    code = """
        import sys, torch
        from ratings import *
        data = [read_ratings(file) for file in sys.argv[1:]]
        for training, _ in data:
            optimizer = adagrad((model := Model()).parameters())
            for batch in [batch for epoch in range(3) for batch in batches(training, epoch)]:
                optimizer.zero_grad()
                loss_of(model(batch), batch).backward()
                optimizer.step()
            print(auc(model, torch.cat([held_out for _, held_out in data])))
    """
    alone = list(
        map(float, run(python_command(code, *files), cwd=ROOT / "examples").stdout.split())
    )
    together = last_number(launch(4, *example("federated.py", *files)))
    silent = launch(4, *example("federated.py", *files, "--silent", 2, "--deadline", 8))
    print(f"alone {alone}, together {together}, with one silent {last_number(silent)}")
    assert together > max(alone) and "round 3: averaged the clients [0, 1]" in silent


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.one = nn.Embedding(20, 4, padding_idx=0)
        self.bag = nn.EmbeddingBag(20, 4, mode="sum")
        self.bag.weight = self.one.weight
        self.frozen = nn.Embedding.from_pretrained(torch.randn(20, 4))
        self.words, self.out = nn.Embedding(20, 4), nn.Linear(4, 20)
        self.out.weight = self.words.weight

    def forward(self, ids):
        return self.out(
            (self.one(ids) * self.frozen(ids) + self.words(ids)).mean(1) + self.bag(ids)
        )


def test_ties_groups_schedules_and_clipping_carry_over(kv):
    outputs = []
    for distributed in (False, True):
        model = Tied()
        groups = [
            {"params": [model.one.weight], "lr": 0.3},
            {"params": model.out.parameters(), "momentum": 0.9},
        ]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        if distributed:
            model, optimizer = skt.distribute(model, optimizer, kv)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        for ids in torch.randint(20, (10, 8, 3), generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(ids), ids[:, 0]).backward()
            nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], 0.5)
            optimizer.step()
            scheduler.step()
        outputs.append(model(ids).detach())
    assert_allclose(*outputs, atol=1e-5)
    assert model.one.variable == model.bag.variable and model.out.weight is model.words.weight
    optimizer.close()

    fresh = Tied()
    with pytest.raises(skv.ArgumentError, match="resume=True"):
        skt.distribute(fresh, torch.optim.SGD(fresh.parameters()), kv)
    fresh, optimizer = skt.distribute(fresh, torch.optim.SGD(fresh.parameters()), kv, resume=True)
    assert_allclose(fresh(ids).detach(), outputs[1])
    optimizer.close()


@pytest.mark.parametrize(
    ("make", "options", "phrase"),
    [
        (torch.optim.RMSprop, {}, "RMSprop"),
        (lambda p: torch.optim.Adam(p, amsgrad=True), {}, "Adam with amsgrad"),
        (torch.optim.SGD, {"local_sparse": ["one"]}, "geo"),
        (torch.optim.SGD, {"mode": "geo", "local_sparse": ["two"]}, "'one', 'bag'"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(kv, make, options, phrase):
    model = Tied()
    with pytest.raises(skv.ArgumentError, match=phrase):
        skt.distribute(model, make(model.parameters()), kv, **options)
    assert kv.variables() == [] and type(model.one) is nn.Embedding


@pytest.mark.parametrize(
    "rule",
    [
        skv.SGD(0.1, 0.9, 0.1, 0.01, weight_bounds=(-0.5, 0.5)),
        skv.Adagrad(0.1, 0.01, initial_accumulator_value=0.1),
        skv.RowwiseAdagrad(0.1, initial_accumulator_value=0.1),
        skv.Adam(0.01, eps=1e-3),
        skv.AdamW(0.01, eps=1e-3),
    ],
    ids=repr,
)
def test_the_pass_cache_matches_direct_training(client, rule):
    generator = torch.Generator().manual_seed(0)
    passes = [
        list(torch.randint(10 * i, 10 * i + 30, (5, 8, 3), generator=generator)) for i in range(4)
    ]
    columns = []
    for cached in (False, True):
        emb = client.create_sparse("emb", 4, optimizer=rule, initializer=skv.Normal(std=0.3))
        one, bag = skt.Embedding(emb, padding_idx=12), skt.EmbeddingBag(emb, "max", padding_idx=13)
        many = skt.EmbeddingBagCollection({"a": emb}, missing="zeros")
        model = nn.ModuleList([one, bag, many])
        optimizer = skt.SparseOptimizer(model)
        for batches in skt.PassCache(model).passes(passes, list) if cached else passes:
            before = client.stats().variables["emb"].steps
            for ids in batches:
                pooled = many(
                    {"a": (ids.flatten(), torch.tensor([0, 5, 5]), torch.full([24], 0.5))}
                )
                loss = (one(ids).sum(1) * bag(ids) - 1).square().mean() + pooled["a"].sin().mean()
                loss.backward()
                nn.utils.clip_grad_norm_(optimizer.parameters(), 0.3)
                optimizer.step()
            assert (client.stats().variables["emb"].steps == before) == cached
        stats = client.stats().variables["emb"]
        columns.append((stats.rows, stats.steps, emb.pull(range(60), columns=list(stats.columns))))
        client.drop("emb")
    assert columns[0][:2] == columns[1][:2]
    error = max(abs(values - columns[1][2][name]).max() for name, values in columns[0][2].items())
    print(f"the largest error is {error:.1e}")
    assert error < 1e-5


def test_a_pass_that_ends_early_is_written_back(kv):
    emb = kv.create_sparse("emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0))
    module = skt.Embedding(emb)
    optimizer = skt.SparseOptimizer(module)
    cache = skt.PassCache(module)
    for ids in cache.passes([torch.tensor([1, 2])] * 2, lambda ids: {"emb": ids}):
        module(ids[:1]).sum().backward()
        optimizer.step()
        cache.flush()
        assert contents(emb) == {1: [-1]}
        emb.add([1], [[10]])
        module(ids[1:]).sum().backward()
        with pytest.raises(skv.ArgumentError, match="key 3 is not in this pass"):
            module(torch.tensor([3]))
        break
    optimizer.step()
    assert contents(emb) == {1: [9], 2: [-1]}
    emb.configure(optimizer=skv.FTRL())
    with pytest.raises(skv.ArgumentError, match="FTRL"):
        skt.PassCache(module)


def test_check_save_lists_every_mismatch(kv, tmp_path):
    def model(store, dim, outputs, dtype="float32"):
        return nn.Sequential(
            skt.Embedding(store.create_sparse("emb", dim, dtype=dtype)), nn.Linear(4, outputs)
        )

    saved = model(kv, 4, 1)
    skt.save_checkpoint(kv, tmp_path / "a", {"model": saved.state_dict()})
    assert skt.check_save(saved, tmp_path / "a") == []
    other = model(skv.LargeScaleKV(), 8, 2, "float16").append(nn.Linear(1, 1, bias=False))
    other[1].bias = None
    assert skt.check_save(other, tmp_path / "a") == [
        "1.bias: the model has none, and the save float32 of shape (1,)",
        "1.weight: the model has float32 of shape (2, 4), and the save float32 of shape (1, 4)",
        "2.weight: the model has float32 of shape (1, 1), and the save none",
        "emb: the model has float16 rows of dim 8, and the save float32 rows of dim 4",
    ]
    kv.drop("emb")
    moved = copy.deepcopy(plain := Tied())
    skt.distribute(moved, torch.optim.SGD(moved.parameters()), kv)[1].close()
    kv.save_all(tmp_path / "b")
    assert skt.check_save(plain, tmp_path / "b") == skt.check_save(moved, tmp_path / "b") == []
    with pytest.raises(skv.FileError):
        skt.check_save(plain, tmp_path)


def test_ranks_skip_a_dense_overflow_together(kv):
    def work(rank):
        model = nn.Linear(1, 1)
        model.register_buffer("ids", torch.tensor([rank]).expand(2, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer = skt.distribute(model, optimizer, kv, rank=rank, world_size=2)
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        for x in (float("inf") if rank else 1.0, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([x])).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.close()
        return scaler.get_scale(), int(model.ids.sum())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [(2, 0), (2, 0)]
    assert kv.stats().variables["weight"].steps == 1
