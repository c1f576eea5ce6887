"""torch.compile on stored modules, and materialize for the tools that cannot take them."""

import io

import onnxruntime
import pytest
import torch
from torch import nn, tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, contents, image
from twins import EVERY_KEY, Model, Plain, WithModules, assert_like_plain, loss_of, outputs, train


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_compiled_model_trains_as_the_plain_one(build):
    def program(build):
        model, optimizer = build()
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        train(compiled, optimizer, range(2))
        model.tower.requires_grad_(False)
        train(compiled, optimizer, range(2))
        return outputs(compiled)

    assert_like_plain(program, build)


@pytest.mark.filterwarnings("ignore")  # The compiler warns where it breaks the graph.
def test_a_compiled_step_clips_and_zeroes_the_tables(kv):
    def program(build):
        model, optimizer = build()

        def step(number):
            loss_of(model, number + 10).backward()
            model.zero_grad()
            loss_of(model, number).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return norm

        run = step if isinstance(build, Plain) else torch.compile(step, backend="eager")
        return [run(0), run(1), outputs(model)]

    assert_like_plain(program, WithModules(kv, sized=False))


class EveryLookup(nn.Module):
    def __init__(self, store, **spec):
        super().__init__()
        one, other = (store.create_sparse(name, dim, **spec) for name, dim in [("a", 3), ("b", 2)])
        self.rows = skt.Embedding(one, padding_idx=2)
        self.weighted = skt.EmbeddingBag(one, "sum", padding_idx=3, include_last_offset=True)
        self.many = skt.EmbeddingBagCollection(
            {"x": one, "y": other, "type": other}, {"x": "max", "y": "mean", "type": "sum"}
        )
        self.factor = nn.Parameter(torch.ones(()))

    def forward(self, keys, **tallies):
        flat, offsets = keys.flatten(), tensor([0, 4, 4])
        bounds = torch.cat([offsets, offsets.new_full((1,), flat.shape[0])])
        pooled = self.many({"x": (flat, offsets), "y": keys, "type": keys}, **tallies)
        # Two equal lookups, which the compiler must not count as one.
        twice = self.rows(keys).sum() + self.rows(keys).sum()
        weighted = self.weighted(flat, bounds, self.factor * flat.cos())
        return twice + sum(each.sin().sum() for each in [weighted, *pooled.values()])


def keys_of(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(-3, 12, (3, 3 + number), generator=generator)


@pytest.mark.parametrize(
    ("backend", "variant"),
    [("inductor", "plain"), ("aot_eager", "cached"), ("aot_eager", "clicks")],
)
def test_every_kind_of_lookup_compiles_to_the_same_training(backend, variant):
    results = []
    for compiled in False, True:
        with skv.LargeScaleKV() as kv:
            accessor = skv.ClickThrough(embedx_threshold=1) if variant == "clicks" else None
            model = EveryLookup(kv, optimizer=skv.SGD(0.1), accessor=accessor)
            optimizer = skt.SparseOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
            run = torch.compile(model, fullgraph=True, backend=backend) if compiled else model
            tallies = {"click": tensor([0.0, 1, 1])} if accessor else {}
            cache = variant == "cached" and skt.PassCache(model)
            for _ in cache.passes([0], lambda _: range(-3, 12)) if cache else [0]:
                for number in range(3):
                    optimizer.zero_grad()
                    run(keys_of(number), **tallies).backward()
                    optimizer.step()
            results.append([image(kv), model.factor.item()])
    assert_close(*results, atol=1e-5, rtol=1e-5)


def test_a_compiled_collection_makes_one_call_of_the_operator(kv):
    graphs = []
    collection = skt.EmbeddingBagCollection({name: kv.create_sparse(name, 2) for name in "abc"})
    compiled = torch.compile(collection, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compiled(dict.fromkeys("abc", tensor([[1]])))
    assert graphs[0].code.count("sparsekv.lookup") == 1


def test_modules_of_one_class_keep_their_own_tables_when_compiled(kv):
    look_up = torch.compile(lambda m, keys: m(keys), fullgraph=True, backend="aot_eager")
    for name, dim in ("a", 1), ("b", 1), ("c", 2):
        module = skt.Embedding(kv.create_sparse(name, dim, **PLAIN_SGD))
        optimizer = skt.SparseOptimizer(module)
        look_up(module, tensor([1])).sum().backward()
        optimizer.step()
        assert contents(module.variable) == {1: [-1] * dim}


def test_compiled_code_may_ask_a_weight_for_its_device_and_type(kv):
    module = skt.Embedding(kv.create_sparse("emb", 2)).double()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def program(keys):
        weight = next(module.parameters())
        return torch.ones(module.embedding_dim, device=weight.device, dtype=module.weight.dtype)

    assert program(tensor([1])).equal(torch.ones(2).double())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "export",
    [
        lambda model: torch.export.export(model, (EVERY_KEY,)),
        lambda model: torch.export.export(model, (EVERY_KEY,), strict=True),
        lambda model: torch.onnx.export(model, (EVERY_KEY,), verbose=False),
        lambda model: make_fx(model)(EVERY_KEY),
        torch.fx.symbolic_trace,
    ],
    ids=["export", "strict", "onnx", "make_fx", "fx"],
)
def test_exporting_a_stored_model_names_materialize(kv, export):
    model = nn.Sequential(skt.EmbeddingBag(kv.create_sparse("emb", 2)), nn.Linear(2, 1))
    with pytest.raises(Exception, match="materialize"):
        export(model)


def test_a_materialized_model_is_plain_and_apart(build):
    model, optimizer = build()
    train(model, optimizer, range(2))
    plain, expected = skt.materialize(model), outputs(model)
    train(model, optimizer, range(2))
    assert_close(outputs(plain), expected)
    assert {type(each) for each in plain.parameters()} == {nn.Parameter}
    with pytest.raises(IndexError):
        plain(EVERY_KEY + 1)
    if model.bag.num_embeddings is not None:
        torch.save(plain, file := io.BytesIO())
        assert b"sparsekv" not in file.getvalue()
        Model().load_state_dict(plain.state_dict())


@pytest.mark.parametrize("count", [0, 1, 2, 3, 8, 9])
def test_materialized_keys_are_found_and_others_are_not(kv, count):
    keys = tensor([-(2**63), 2**63 - 1, 7, -1, 40, 2**40, 9, 12, 11])[:count]
    module = skt.Embedding(kv.create_sparse("emb", 2), num_embeddings=None)
    module.variable.push(keys, torch.ones(count, 2))
    assert skt.materialize(module)(keys).equal(module(keys))
    unknown = tensor([0, 8, 2**62, -(2**62)])
    assert not skt.materialize(module, missing="zeros")(unknown).any()
    for key in unknown:
        with pytest.raises(IndexError, match=f"key {key} had no row"):
            skt.materialize(module)(key)
    module.missing = "zeros"
    assert not skt.materialize(module)(unknown).any()


def test_keys_below_num_embeddings_need_no_rows(kv):
    module = skt.Embedding(kv.create_sparse("emb", 2), num_embeddings=5, padding_idx=3)
    assert type(skt.materialize(module)) is nn.Embedding
    module.variable.push([99], [[1, 1]])
    keys = tensor([0, 1, 2, 3, 4, 99])
    assert skt.materialize(module)(keys).equal(module(keys))


@pytest.mark.filterwarnings("ignore")
def test_export_and_onnx_take_a_materialized_model(kv):
    model = EveryLookup(kv, optimizer=skv.SGD(0.1))
    for name in "ab":
        kv[name].push(range(-3, 12), torch.randn(15, kv[name].dim))
    plain, example, other = skt.materialize(model).eval(), keys_of(0), keys_of(0).flip(0, 1)
    exported = torch.export.export(plain, (example,))
    assert_close(exported.module()(other), model(other))
    with pytest.raises((IndexError, RuntimeError)):
        exported.module()(other + 100)
    converted = torch.onnx.export(exported, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(converted)
    assert_close(tensor(session.run(None, {"keys": other.numpy()})[0]), model(other).detach())
    with pytest.raises(Exception, match="out of"):
        session.run(None, {"keys": other.numpy() + 100})
