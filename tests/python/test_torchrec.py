"""sparsekv.torchrec against TorchRec's own modules. `./dev torchrec` runs these."""

import copy
import dataclasses
import importlib.util
import re
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, tensor
from torch.testing import assert_close

import sparsekv as skv
import sparsekv.torch as skt
from support import ROOT, contents, run

# The other environments collect this file too, and then leave its tests out.
if importlib.util.find_spec("torchrec"):
    import torchrec
    from tensordict import TensorDict
    from torchrec import DataType, KeyedJaggedTensor, PoolingType
    from torchrec.distributed import DistributedModelParallel
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
    from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
    from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
    from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
    from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

    import sparsekv.torchrec as skr

pytestmark = pytest.mark.torchrec

ROWS, DIM, BATCH = 40, 8, 16
FEATURES = ["unused", "tags", "user", "never", "item", "history"]
# The accumulator starts above zero, since a first step from zero magnifies rounding.
RULE = {"lr": 0.1, "initial_accumulator_value": 0.01}


@pytest.fixture(params=["kv", "client"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["EmbeddingBagCollection", "EmbeddingCollection"])
def kind(request):
    return request.param


@pytest.fixture
def distribute():
    optimizers = []

    def call(model, optimizer, store):
        optimizers.append(skt.distribute(model, optimizer, store)[1])
        return optimizers[-1]

    yield call
    for optimizer in optimizers:
        optimizer.communicator.stop()


def config(name, features=(), rows=ROWS, dim=DIM, kind="EmbeddingBagCollection", **options):
    make = getattr(torchrec, kind.replace("Collection", "Config"))
    return make(rows, dim, name, feature_names=list(features), **options)


def configs(kind="EmbeddingBagCollection", **options):
    """Two features share "films", and "user" has its table's name by default."""
    names = {"films": ["item", "history"], "user": [], "words": ["tags", "never"]}
    return [config(name, features, kind=kind, **options) for name, features in names.items()]


def configs_with_a_shared_feature(kind):
    pooled = {"pooling": PoolingType.MEAN, "dim": 3} if "Bag" in kind else {}
    return [*configs(kind), config("more", ["history"], kind=kind, **pooled)]


def jagged(number, size=BATCH, dtype=torch.int64):
    """Bags of 0 to 3 keys, with weights. Those of "never" are all empty."""
    generator = torch.Generator().manual_seed(number)
    lengths = torch.randint(4, (len(FEATURES), size), generator=generator)
    lengths[FEATURES.index("never")] = 0
    count = int(lengths.sum())
    return KeyedJaggedTensor(
        keys=FEATURES,
        values=torch.randint(ROWS, (count,), generator=generator).to(dtype),
        weights=torch.rand(count, generator=generator) + 0.5,
        lengths=lengths.flatten().to(dtype),
    )


def stored(tables, store, kind="EmbeddingBagCollection", **options):
    return getattr(skr, kind)(tables, store=store, optimizer=skv.RowwiseAdagrad(**RULE), **options)


def twins(kind, store, make=configs_with_a_shared_feature, **options):
    """TorchRec's collection and ours, with the same rows."""
    torch.manual_seed(0)
    theirs = getattr(torchrec, kind)(make(kind), **options)
    ours = stored(make(kind), store, kind, **options)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def parts(output):
    """All that a collection's output holds, in a form that assert_close takes."""
    if isinstance(output, torchrec.KeyedTensor):
        return {f"{place} {k}": v for place, (k, v) in enumerate(output.to_dict().items())}
    assert all(type(each) is torchrec.JaggedTensor for each in output.values())
    return {
        f"{place} {name}": (each.values(), each.lengths(), each.weights_or_none())
        for place, (name, each) in enumerate(output.items())
    }


def step(collection, optimizer, features):
    output = parts(collection(features))
    optimizer.zero_grad()
    sum((v[0] if isinstance(v, tuple) else v).sin().sum() for v in output.values()).backward()
    optimizer.step()
    return output


def assert_train_alike(theirs, ours, batches, optimizer=None):
    optimizers = RowWiseAdagrad(theirs.parameters(), **RULE), optimizer or skt.SparseOptimizer(ours)
    for batch in batches:
        assert_close(step(ours, optimizers[1], batch()), step(theirs, optimizers[0], batch()))
    assert_close(list(ours.state_dict().values()), list(theirs.state_dict().values()))


BATCHES = [partial(jagged, 0), partial(jagged, 1, 5, torch.int32), partial(jagged, 2, 1)]


def dlrm(collection):
    torch.manual_seed(1)
    return DLRM(collection, 3, [16, DIM], [16, 1])


def plain_dlrm():
    torch.manual_seed(0)
    return dlrm(torchrec.EmbeddingBagCollection(configs(), is_weighted=True))


def dense_of(model):
    return {name: p for name, p in model.named_parameters() if "embedding_bags" not in name}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def optimizers_of(model):
    return [RowWiseAdagrad(model.sparse_arch.parameters(), **RULE), sgd(dense_of(model).values())]


def losses(model, optimizers, numbers):
    result = []
    for number in numbers:
        features = jagged(number)
        dense = torch.rand(BATCH, 3, generator=torch.Generator().manual_seed(number))
        labels = (features["item"].lengths() > 1).float()
        logits = model(dense, features).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        result.append(loss.item())
    return np.array(result)


@pytest.fixture(scope="module")
def reference():
    """The losses of TorchRec's own DLRM, and its last weights."""
    model = plain_dlrm()
    result = losses(model, optimizers_of(model), range(200))
    assert result[-20:].mean() < result[:20].mean() - 0.05
    return result, model.state_dict()


@pytest.mark.parametrize("how", ["one line", "distribute"])
def test_dlrm_trains_as_with_torchrecs_collection(how, store, distribute, reference):
    if how == "distribute":
        model = plain_dlrm()
        optimizer = distribute(model, optimizers_of(model), store)
    else:
        model = dlrm(stored(configs(), store, is_weighted=True))
        model.load_state_dict(plain_dlrm().state_dict())
        optimizer = skt.SparseOptimizer(model, dense=sgd(model.parameters()))
    assert type(model.sparse_arch.embedding_bag_collection) is skr.EmbeddingBagCollection
    error = np.abs(losses(model, [optimizer], range(200)) - reference[0]).max()
    print(f"{how}, {type(store).__name__}: the losses differ by at most {error:.1e}")
    assert error < 1e-5
    (plain := plain_dlrm()).load_state_dict(model.state_dict())
    assert_close(plain.state_dict(), reference[1], atol=1e-5, rtol=0)


def test_a_collection_trains_as_torchrecs(kind, store):
    # The features have weights, which these tables must ignore.
    theirs, ours = twins(kind, store)
    assert_train_alike(theirs, ours, BATCHES)
    assert sorted(store.variables()) == ["films", "more", "user", "words"]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    assert any(name.endswith("history@more") for name in parts(ours(jagged(0))))


def test_an_embedding_collection_gives_indices_and_describes_itself(kv):
    theirs, ours = twins("EmbeddingCollection", kv, need_indices=True)
    assert_train_alike(theirs, ours, BATCHES[:1])
    for name in ("need_indices", "embedding_dim", "embedding_names_by_table"):
        assert getattr(ours, name)() == getattr(theirs, name)()


def test_all_tables_take_one_read(kind, kv, monkeypatch):
    ours, calls, native = twins(kind, kv)[1], [], kv._native

    class Counting:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(native, name)

    monkeypatch.setattr(kv, "_native", Counting())
    monkeypatch.setattr(kv._rows, "_native", Counting())
    ours(jagged(0))
    # known_spec is answered from the cache.
    assert len([call for call in calls if call != "known_spec"]) == 1


@pytest.mark.parametrize("weighted", [False, True])
def test_the_shortcut_for_jagged_batches_gives_the_bits_of_separate_calls(kv, client, weighted):
    collections = [stored(configs(), store, is_weighted=weighted) for store in (kv, client)]
    # A hook makes the collection call each module by itself.
    collections[1].embedding_bags["user"].register_forward_hook(lambda *_: None)
    for collection in collections:
        optimizer = skt.SparseOptimizer(collection)
        for step in range(3):
            for number in range(step + 1):
                batch = jagged(number)
                pooled = collection(batch).values()
                batch.values().zero_()
                pooled.exp().sum().backward()
            optimizer.step()
    for name in kv:
        assert contents(kv[name]) == contents(client[name]) != {}


def test_features_with_batch_sizes_of_their_own(kind, kv):
    def batch():
        return KeyedJaggedTensor(
            keys=["user", "history", "item"],
            values=torch.arange(9),
            lengths=tensor([1, 2, 0, 3, 1, 2]),
            stride_per_key_per_rank=[[1], [3], [2]],
            inverse_indices=(
                ["item", "user", "history"],
                tensor([[1, 0, 0, 1], [0, 0, 0, 0], [2, 2, 0, 1]]),
            ),
        )

    def make(kind):
        return [each for each in configs_with_a_shared_feature(kind) if each.name != "words"]

    assert_train_alike(*twins(kind, kv, make), [batch, batch])


def test_a_tensor_dict_is_an_input(kind, kv):
    def batch():
        return TensorDict(
            {
                name: torch.nested.nested_tensor_from_jagged(each.values(), each.offsets())
                for name, each in jagged(0).to_dict().items()
            }
        )

    assert_train_alike(*twins(kind, kv), [batch])


def test_position_weights_get_their_gradients(kv):
    gradients = []
    for collection in twins("EmbeddingBagCollection", kv, configs, is_weighted=True):
        positions = PositionWeightedModuleCollection({"history": 3})
        model = FeatureProcessedEmbeddingBagCollection(collection, positions)
        model(jagged(0)).values().sin().sum().backward()
        gradients.append(positions.position_weights["history"].grad)
    assert gradients[0].any()
    assert_close(*gradients)


def test_hooks_on_a_table_run_after_distribute(kind, kv, distribute):
    theirs = getattr(torchrec, kind)(configs_with_a_shared_feature(kind))
    next(theirs.children())["films"].register_forward_hook(lambda _, __, output: 2 * output)
    ours = copy.deepcopy(theirs)
    optimizer = distribute(ours, RowWiseAdagrad(ours.parameters(), **RULE), kv)
    assert type(ours) is getattr(skr, kind)
    assert_train_alike(theirs, ours, BATCHES, optimizer)


def test_a_subclass_keeps_its_forward_after_distribute(kv, distribute):
    class Shifted(torchrec.EmbeddingBagCollection):
        def forward(self, features):
            output = super().forward(features)
            return torchrec.KeyedTensor(output.keys(), output.length_per_key(), output.values() + 1)

    ours = copy.deepcopy(theirs := Shifted(configs()))
    optimizer = distribute(ours, RowWiseAdagrad(ours.parameters(), **RULE), kv)
    assert type(ours.embedding_bags["user"]) is skt.EmbeddingBag
    assert_train_alike(theirs, ours, BATCHES, optimizer)


def test_an_untrained_collections_state_loads_into_torchrecs(kind, kv):
    ours, theirs = stored(configs(kind), kv, kind), getattr(torchrec, kind)(configs(kind))
    theirs.load_state_dict(ours.state_dict())
    assert_close(parts(ours(jagged(0))), parts(theirs(jagged(0))))
    assert len(kv["films"]) == 0


@pytest.mark.parametrize("how", ["one line", "distribute"])
def test_tables_on_the_meta_device_are_never_allocated(kind, how, kv, distribute):
    tables = configs(kind, rows=10**12, weight_init_min=2.0, weight_init_max=3.0)
    if how == "distribute":
        model = getattr(torchrec, kind)(tables, device=torch.device("meta"))
        optimizer = distribute(model, RowWiseAdagrad(model.parameters(), **RULE), kv)
    else:
        model = stored(tables, kv, kind, device=torch.device("meta"))
        optimizer = skt.SparseOptimizer(model)
    variable = next(model.children())["user"].variable
    assert (len(variable), variable.spec.initializer) == (0, skv.Uniform(2, 3))
    assert model.device == torch.device("cpu")
    step(model, optimizer, jagged(0))
    assert len(variable) == len(jagged(0)["user"].values().unique())


@pytest.mark.parametrize(
    ("init_fn", "expected"),
    [
        (None, skv.Uniform(-0.25, 0.25)),
        (nn.init.uniform_, skv.Uniform(0, 1)),
        (partial(nn.init.uniform_, a=-1), skv.Uniform(-1, 1)),
        (nn.init.xavier_uniform_, skv.Uniform(-0.5, 0.5)),
        (partial(nn.init.normal_, std=0.5), skv.Normal(0, 0.5)),
        (lambda weight: weight.data.normal_(2), skv.Normal(2, 1)),
        (nn.init.zeros_, skv.Constant(0)),
        (nn.init.ones_, skv.Constant(1)),
    ],
)
def test_the_initializer_follows_the_config(init_fn, expected, kv):
    stored([config("t", rows=16, init_fn=init_fn)], kv)
    assert dataclasses.astuple(kv["t"].spec.initializer) == pytest.approx(
        dataclasses.astuple(expected)
    )
    assert type(kv["t"].spec.initializer) is type(expected)


def test_the_initial_range_may_be_one_value(kv):
    stored([config("t", weight_init_min=0.5, weight_init_max=0.5)], kv)
    assert kv["t"].pull([3]).tolist() == [[0.5] * DIM]


@pytest.mark.parametrize(
    "init_fn",
    [
        nn.init.orthogonal_,
        nn.init.trunc_normal_,
        lambda weight: weight.data.normal_().mul_(2),
        lambda weight: weight.data.normal_()[0].zero_(),
        lambda weight: weight.data.copy_(torch.ones(ROWS, DIM)),
        lambda weight: None,
    ],
)
def test_an_init_fn_that_the_store_cannot_follow_is_refused(init_fn, kv, distribute):
    def tables():
        return [config("first"), config("odd", init_fn=init_fn)]

    with pytest.raises(skv.ArgumentError, match=r'"odd".*init_fn.*initializer='):
        stored(tables(), kv)
    model = torchrec.EmbeddingBagCollection(tables(), device=torch.device("meta"))
    with pytest.raises(skv.ArgumentError, match=r'"odd".*init_fn.*real device'):
        distribute(model, sgd(model.parameters()), kv)
    assert kv.variables() == []

    # Both messages give advice that works.
    stored(tables(), kv, initializer=skv.Constant(1))
    assert kv["odd"].spec.initializer == skv.Constant(1)
    model = torchrec.EmbeddingBagCollection(tables())
    before = copy.deepcopy(model.state_dict())
    distribute(model, sgd(model.parameters()), kv)
    assert_close(model.state_dict(), before)


def test_the_data_type_is_how_rows_are_stored(kind, kv):
    theirs, ours = twins(kind, kv, partial(configs, data_type=DataType.FP16))
    # TorchRec also rounds each sum to half precision.
    assert_close(parts(ours(jagged(0))), parts(theirs(jagged(0))), atol=1e-3, rtol=0)
    stored([config("brain", data_type=DataType.BF16)], kv)
    assert (kv["user"].spec.dtype, kv["brain"].spec.dtype) == ("float16", "bfloat16")


def test_bad_configs_leave_the_store_as_it_was(kv):
    kv.create_sparse("taken", 3)
    for bad, message in [
        (config("good"), "two tables"),
        (config("a.b"), "no table can have the name"),
        (config("t", data_type=DataType.INT8), "INT8"),
        (config("t", pooling=PoolingType.NONE), "pooling"),
        (config("t", kind="EmbeddingCollection"), "must be an EmbeddingBagConfig"),
        (config("taken"), "taken"),
    ]:
        with pytest.raises((ValueError, skv.Error), match=message):
            stored([config("good"), bad], kv)
    kind = "EmbeddingCollection"
    with pytest.raises(skv.ArgumentError, match="one dim"):
        stored([config("a", kind=kind), config("b", dim=3, kind=kind)], kv, kind)
    with pytest.raises(skv.ArgumentError, match="optimizer names"):
        skr.EmbeddingBagCollection(configs(), store=kv, optimizer={"user": skv.SGD()})
    with pytest.raises(skv.ArgumentError, match="give the collection an optimizer"):
        skr.EmbeddingBagCollection(configs(), store=kv)
    with pytest.raises(skv.ArgumentError, match="not a table of dim 8"):
        skr.EmbeddingBagCollection([config("taken")], store=kv)
    assert kv.variables() == ["taken"]


def test_bad_calls_name_their_cause(kind, kv):
    ours = stored([config("absent", kind=kind)], kv, kind)
    with pytest.raises(skv.ArgumentError, match='the feature "absent" is not among'):
        ours(jagged(0))
    with pytest.raises(skv.ArgumentError, match="drop the store's variables"):
        ours.reset_parameters()
    with pytest.raises(skv.ArgumentError, match="materialize"):
        torchrec.fx.symbolic_trace(ours)


def test_a_collection_without_an_optimizer_serves_a_save(kv, tmp_path):
    rules = {"films": skv.SGD(lr=0.5), "user": skv.Adam(), "words": skv.Adagrad()}
    ours = skr.EmbeddingBagCollection(configs(), store=kv, optimizer=rules, seed=7)
    assert {name: kv[name].spec.optimizer for name in rules} == rules
    assert kv["user"].spec.seed == 7
    step(ours, skt.SparseOptimizer(ours), jagged(0))
    kv.save_all(tmp_path / "save")
    with skv.open(tmp_path / "save", memory="64MiB") as saved:
        served = skr.EmbeddingBagCollection(configs(), store=saved)
        assert_close(parts(served(jagged(1))), parts(ours(jagged(1))))


@pytest.mark.parametrize("how", ["one line", "distribute"])
def test_materialize_gives_torchrecs_own_collection(kind, how, kv, distribute):
    if how == "distribute":
        tables = configs_with_a_shared_feature(kind)
        ours = getattr(torchrec, kind)(tables, device=torch.device("meta"))
        optimizer = distribute(ours, sgd(ours.parameters()), kv)
    else:
        ours = stored(configs_with_a_shared_feature(kind), kv, kind)
        optimizer = ours.fused_optimizer
    step(ours, optimizer, jagged(0))
    plain = skt.materialize(ours)
    assert (type(plain), type(ours)) == (getattr(torchrec, kind), getattr(skr, kind))
    assert not any(type(each).__module__.startswith("sparsekv") for each in plain.modules())
    assert_close(parts(plain(jagged(1))), parts(ours(jagged(1))))
    plain.reset_parameters()
    assert not torch.equal(*(next(iter(each.state_dict().values())) for each in (plain, ours)))


def test_materialize_keeps_keys_beyond_num_embeddings(kv):
    ours = stored([config("t")], kv, is_weighted=True)
    keys, weights = tensor([3, 2**50, -7]), tensor([1.0, 2.0, 3.0])
    features = KeyedJaggedTensor(["t"], keys, weights, lengths=tensor([2, 0, 1]))
    step(ours, skt.SparseOptimizer(ours), features)
    assert_close(parts(skt.materialize(ours)(features)), parts(ours(features)))


def test_a_compiled_collection_trains_as_torchrecs(kind, kv):
    torch.compiler.reset()
    options = {"is_weighted": True} if "Bag" in kind else {}
    theirs, ours = twins(kind, kv, configs, **options)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    # Each batch has another number of keys, so a graph for each would pass this limit.
    with torch._dynamo.config.patch(recompile_limit=2):
        assert_train_alike(theirs, compiled, [partial(jagged, number) for number in range(5)])


def test_distribute_unwraps_keyed_optimizers(kv, distribute, reference):
    model = plain_dlrm()
    tables = dict(model.sparse_arch.named_parameters())
    combined = CombinedOptimizer(
        [
            KeyedOptimizerWrapper(tables, partial(RowWiseAdagrad, **RULE)),
            CombinedOptimizer([KeyedOptimizerWrapper(dense_of(model), sgd)]),
        ]
    )
    with pytest.raises(skv.ArgumentError, match="cannot reproduce GradientClippingOptimizer"):
        distribute(model, GradientClippingOptimizer(combined), kv)
    optimizer = distribute(model, combined, kv)
    assert_close(losses(model, [optimizer], range(10)), reference[0][:10], atol=1e-5, rtol=0)


def test_clipping_and_warm_up_wrap_the_fused_optimizer(kv):
    theirs, ours = twins("EmbeddingBagCollection", kv)
    keyed = KeyedOptimizerWrapper(dict(theirs.named_parameters()), partial(RowWiseAdagrad, **RULE))
    for collection, inner in [(theirs, keyed), (ours, ours.fused_optimizer)]:
        clipped = GradientClippingOptimizer(inner, GradientClipping.NORM, max_gradient=1.0)
        optimizer = WarmupOptimizer(clipped, [WarmupStage(WarmupPolicy.LINEAR, 5, 0.1)], lr=0.3)
        for batch in BATCHES:
            step(collection, optimizer, batch())
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_materialized_collection_can_be_exported(kv):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.collection = stored(configs(), kv)

        def forward(self, keys, lengths):
            return self.collection(KeyedJaggedTensor(FEATURES, keys, lengths=lengths)).values()

    model, arguments = Model(), (jagged(0).values(), jagged(0).lengths())
    with pytest.raises(skv.ArgumentError, match="materialize"):
        torch.export.export(model, arguments)
    exported = torch.export.export(skt.materialize(model), arguments)
    assert_close(exported.module()(*arguments), model(*arguments))


def test_an_optimizer_in_backward_is_refused(kv, distribute):
    model = plain_dlrm()
    apply_optimizer_in_backward(RowWiseAdagrad, model.sparse_arch.parameters(), RULE)
    with pytest.raises(skv.ArgumentError, match="apply_optimizer_in_backward"):
        distribute(model, sgd(dense_of(model).values()), kv)
    assert kv.variables() == []
    with pytest.raises(skv.ArgumentError, match="its rows are in the store"):
        apply_optimizer_in_backward(RowWiseAdagrad, stored(configs(), kv).parameters(), RULE)


# DistributedModelParallel uses things that TorchRec and PyTorch have deprecated.
allow_deprecated = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def sharded(tmp_path):
    """Builds the DLRM under DistributedModelParallel, and its dense optimizer."""

    def build(store):
        model = dlrm(collection := stored(configs(), store, is_weighted=True))
        model.load_state_dict(plain_dlrm().state_dict())
        model = DistributedModelParallel(model, device=torch.device("cpu"))
        assert model.module.sparse_arch.embedding_bag_collection is collection
        assert not model.plan.plan
        return model, KeyedOptimizerWrapper(dict(model.named_parameters()), sgd)

    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield build
    dist.destroy_process_group()


@allow_deprecated
def test_torchrecs_training_recipe_trains_and_resumes(kv, sharded, reference):
    model, dense = sharded(kv)
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    first = losses(model, [optimizer], range(5))
    states = model.state_dict(), optimizer.state_dict()
    with skv.LargeScaleKV() as other:
        model, dense = sharded(other)
        optimizer = CombinedOptimizer([model.fused_optimizer, dense])
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        second = losses(model, [optimizer], range(5, 10))
    assert_close(np.concatenate([first, second]), reference[0][:10], atol=1e-5, rtol=0)


@allow_deprecated
def test_a_fused_optimizer_that_is_never_stepped_is_an_error(kv, sharded):
    model, dense = sharded(kv)
    with pytest.raises(skv.ArgumentError, match="cannot train the stored variable"):
        losses(model, [dense], range(1))


@pytest.mark.parametrize("is_weighted", [False, True])
def test_sparsekvs_own_collection_takes_a_keyed_jagged_tensor(is_weighted, kv):
    theirs, _ = twins("EmbeddingBagCollection", kv, configs, is_weighted=is_weighted)
    variables = {f: kv[c.name] for c in theirs.embedding_bag_configs() for f in c.feature_names}
    ours = skt.EmbeddingBagCollection(variables, is_weighted=is_weighted)
    assert_close(ours(jagged(0)), theirs(jagged(0)).to_dict())
    with pytest.raises(skv.ArgumentError, match="is_weighted"):
        skt.EmbeddingBagCollection(variables)(jagged(0))


def test_the_example_learns():
    output = run([sys.executable, ROOT / "examples/torchrec_dlrm.py"]).stdout
    *figures, rows = map(float, re.findall(r"([\d.]+)\n", output))
    assert figures[-1] < 0.1 < 0.6 < figures[0]
    assert rows == 100
