"""The store's Python interface: arguments, variables, errors and settings."""

import copy
import dataclasses
import inspect
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import sparsekv as skv
import sparsekv.torch as skt
from sparsekv import _native
from sparsekv._settings import Settings
from support import PLAIN_SGD, contents


def test_every_form_of_keys_gives_the_same_rows(store):
    emb = store.create_sparse("emb", 3)
    emb.push([9, 4], np.ones((2, 3), np.float64))
    expected = emb.pull(np.array([9, 4, 9]))
    assert expected.dtype == np.float32
    for keys in (
        [9, 4, 9],
        (9, 4, 9),
        np.array([9, 4, 9], np.int32),
        np.array([9, 4, 9], np.uint64),
        np.array([9, 4, 9], ">u8"),
        np.array([9, 0, 4, 0, 9])[::2],
        np.frombuffer(b"\0" + np.array([9, 4, 9]).tobytes(), np.int64, offset=1),
        torch.tensor([9, 4, 9]),
    ):
        assert_array_equal(emb.pull(keys), expected)
    assert_array_equal(emb.pull(9), expected[0])
    assert emb.pull([[9], [4]]).shape == (2, 1, 3)
    assert emb.pull([]).shape == (0, 3)


def test_all_64_bits_of_a_key_count(store):
    emb = store.create_sparse("emb", 1, **PLAIN_SGD)
    keys = [0, -1, -2, -(2**63), 2**63 - 1, 5, 2**32 + 5, 2**53, 2**53 + 1]
    emb.assign(keys, np.arange(9))
    assert contents(emb) == {key: [i] for i, key in enumerate(keys)}
    assert emb.pull([2**64 - 1, -2, 2**53 + 1]).tolist() == [[1], [2], [8]]


@pytest.mark.parametrize(
    "keys", [[1.0], np.ones(2), torch.ones(2), ["cat"], [True], None, [2**64], [[1], [2, 3]]]
)
def test_what_is_no_key_is_refused(kv, keys):
    with pytest.raises(ValueError, match="key") as caught:
        kv.create_sparse("emb", 2).pull(keys)
    assert isinstance(caught.value, skv.Error)


def test_row_operations(store):
    emb = store.create_sparse("emb", 2, optimizer=skv.Adagrad(0.1), initializer=skv.Constant(1))
    assert emb.pull([7], missing="zeros").tolist() == [[0, 0]]
    emb.push([7, 7], [[1, 1], [3, 3]])
    assert emb.pull(7) == pytest.approx(0.9)
    emb.push([7], [[3, 3]], lr=0)
    columns = emb.pull([7], columns=["weights", "sum"])
    assert columns["weights"] == pytest.approx(0.9)
    assert columns["sum"].tolist() == [[25, 25]]

    emb.assign([8], columns)
    emb.add([8], torch.ones(1, 2, dtype=torch.bfloat16))
    emb.erase([7])
    emb.push([], [])
    emb.prefetch([8])
    assert emb.contains([[7, 8]]).tolist() == [[False, True]]
    assert (len(emb), 8 in emb, 7 in emb) == (1, True, False)
    [(keys, scanned)] = emb.scan(columns=["sum", "weights"])
    assert (keys.dtype, keys.tolist(), scanned["sum"].tolist()) == (np.int64, [8], [[25, 25]])
    assert scanned["weights"] == pytest.approx(1.9)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (33, 100)])
def test_dense_variables(store, shape):
    value = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    w = store.create_dense("w", value, optimizer=skv.SGD(0.5))
    w.push(2 * np.ones(shape))
    w.add(value)
    assert w.shape == shape
    assert_array_equal(store["w"].pull(), 2 * value - 1, strict=True)
    w.assign(value)
    assert_array_equal(store.create_dense("w", -value, optimizer=skv.SGD(0.5)).pull(), value)


def test_many_variables_in_one_call(store):
    store.create_sparse("a", 1, **PLAIN_SGD)
    store.create_dense("w", [0, 0], optimizer=skv.SGD(1))
    store.push({"a": ([1], [[2]]), "w": [3, 4]}, lr={"w": 2})
    with pytest.raises(ValueError, match='"w"'):
        store.push({"a": ([1], [[2]]), "w": [np.nan, 4]})
    pulled = store.pull({"a": [1], "w": None})
    assert {name: rows.tolist() for name, rows in pulled.items()} == {"a": [[-2]], "w": [-6, -8]}
    assert store.variables() == list(store) == ["a", "w"]
    assert store.stats().variables["a"].steps == 1


def test_errors_are_ours_and_the_built_in_ones(store, tmp_path):
    emb = store.create_sparse("emb", 2)
    for call, built_in, phrase in [
        (lambda: store["other"], KeyError, "other"),
        (lambda: store[5], TypeError, "str"),
        (lambda: emb.push([1, 2, 3], np.ones((2, 3))), ValueError, r"\(2, 3\).*\(3, 2\)"),
        (lambda: emb.push([1], [[1, np.inf]]), ValueError, "key 1"),
        (lambda: emb.push([1], [["a", "b"]]), TypeError, "numbers"),
        (lambda: emb.push([1], [[1, 1]], lr=-1), ValueError, "lr"),
        (lambda: emb.pull([1], missing="nan"), ValueError, "'zeros'"),
        (lambda: emb.pull([1], columns=["age"]), ValueError, "'sum'"),
        (lambda: store.pull({"emb": None}), ValueError, "needs keys"),
        (lambda: store.create_sparse("emb", 3), ValueError, '"dim":2.*"dim":3'),
        (lambda: store.create_sparse("x", 0), ValueError, "dim"),
        (lambda: store.create_sparse("x", 2, optimizer=skv.SGD), TypeError, "Adagrad"),
        (lambda: store.create_sparse("x", 2, optimizer=skv.SGD(np.nan)), ValueError, "lr"),
        (lambda: store.load_all(tmp_path / "nothing"), OSError, "nothing"),
        (lambda: store.save_all(tmp_path / "s", attachment="text"), TypeError, "bytes"),
        (lambda: skv.LargeScaleKV(memory="lots"), ValueError, "lots"),
        (lambda: skv.LargeScaleKV(memory=1000), ValueError, "16 MiB"),
        (lambda: skv.LargeScaleKV(durability="all"), ValueError, "'sync'"),
        (lambda: skv.connect("nowhere"), ValueError, "HOST:PORT"),
    ]:
        with pytest.raises(built_in, match=phrase) as caught:
            call()
        assert isinstance(caught.value, skv.Error)
    assert (store.variables(), len(emb)) == (["emb"], 0)


def test_a_server_that_is_gone_is_a_connection_error(servers):
    with skv.connect(servers.addresses, timeout=3) as kv:
        servers[1].kill()
        with pytest.raises(ConnectionError, match=servers[1].address):
            kv.stats()


@pytest.mark.parametrize("address", ["grpc://127.0.0.1:7070", "127.0.0.1:7070,127.0.0.1:7071"])
def test_an_address_is_not_taken_for_a_directory(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="use connect"):
        skv.LargeScaleKV(address)
    assert not list(tmp_path.iterdir())
    skv.LargeScaleKV(f"./{address}").close()


def test_a_terminal_is_told_of_a_long_wait_to_connect(servers, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    servers[0].kill()
    with pytest.raises(ConnectionError):
        skv.connect(servers.addresses, timeout=4)
    assert f"waiting up to 4 s for the servers at {servers.addresses}" in capsys.readouterr().err


def test_creating_again_names_only_what_differs(store):
    store.create_sparse("emb", 16)
    with pytest.raises(ValueError, match=r'with {"dim":16}, and not {"dim":32}; configure it'):
        store.create_sparse("emb", 32)


def test_saves_and_loads(store, tmp_path):
    save = tmp_path / "caf\udce9"
    emb = store.create_sparse("emb", 1, **PLAIN_SGD)
    emb.assign([1, 2], [1, 2])
    future = store.save_all(save, attachment=b"\0dense", wait=False)
    emb.erase([2])
    assert future.result().rows_written == 2
    assert store.load_all(save) == b"\0dense"
    assert contents(emb) == {1: [1], 2: [2]}

    assert store.save("emb", save, incremental=True).fallbacks
    emb.assign([3], [3])
    assert store.save("emb", save, incremental=True).rows_written == 1
    warm = store.create_sparse("warm", 1, optimizer=skv.Adam())
    store.load("warm", save, source="emb", weights_only=True)
    assert (contents(warm), warm.spec.optimizer) == (contents(emb), skv.Adam())
    warm.configure(optimizer=skv.SGD(2))
    assert warm.spec.optimizer == skv.SGD(2)


def test_a_handle_follows_a_variable_that_another_client_replaced(client, servers):
    emb = client.create_sparse("emb", 2, **PLAIN_SGD)
    with skv.connect(servers.addresses) as other:
        for dim, use in [(3, lambda: emb.pull([1])), (4, lambda: emb.push([1], np.ones((1, 4))))]:
            other.drop("emb")
            other.create_sparse("emb", dim, **PLAIN_SGD)
            use()
    assert emb.pull([1]).tolist() == [[-1] * 4]


def test_use_after_close_or_drop_raises(store):
    emb = store.create_sparse("emb", 8)
    dropped = store.create_sparse("dropped", 8)
    store.drop("dropped")
    with pytest.raises(KeyError, match="dropped"):
        dropped.pull([1])

    pulling = threading.Event()
    errors = []

    def pull_until_closed():
        try:
            while True:
                emb.pull(np.arange(100_000))
                pulling.set()
        except skv.Error as error:
            errors.append(str(error))

    thread = threading.Thread(target=pull_until_closed)
    thread.start()
    pulling.wait()
    store.close()
    thread.join()
    assert errors == ["the store is closed"]
    assert repr(emb) == "SparseVariable('emb', unavailable)"


def test_only_a_client_can_be_pickled(client, kv):
    emb = client.create_sparse("emb", 1, **PLAIN_SGD)
    pickle.loads(pickle.dumps(emb)).push([1], [1])
    assert contents(emb) == {1: [-1]}
    assert copy.deepcopy(emb) == emb
    with pytest.raises(TypeError, match="connect"):
        pickle.dumps(kv)


def test_arrays_of_the_right_type_are_not_copied(kv):
    emb = kv.create_sparse("emb", 64)
    keys, grads = np.arange(100_000), torch.ones(100_000, 64)
    tracemalloc.start()
    emb.push(keys, grads)
    during_push = tracemalloc.get_traced_memory()[1]
    rows = emb.pull(keys)
    during_pull = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert during_push < keys.nbytes / 2
    assert rows.nbytes <= during_pull < rows.nbytes + keys.nbytes / 2


def test_hash_keys():
    # XXH3-64 of no bytes, from the algorithm's test vectors.
    assert skv.hash_keys("").view(np.uint64) == 0x2D06800538D394C2
    keys = skv.hash_keys(np.array([["cat", "café"], ["dog", "cat"]]))
    assert (keys.dtype, keys.shape, len(set(keys.flat))) == (np.int64, (2, 2), 3)
    assert_array_equal(skv.hash_keys(text for text in [b"cat", "café".encode()]), keys[0])
    with pytest.raises(skv.ArgumentError, match="int"):
        skv.hash_keys(["cat", 5])
    with pytest.raises(skv.ArgumentError, match="differ in length"):
        skv.hash_keys([["cat"], ["cat", "dog"]])


def test_the_settings_classes_have_the_librarys_names_and_defaults(kv):
    roles = {
        "optimizer": skv.Optimizer,
        "initializer": skv.Initializer,
        "admission": skv.Admission,
        "expiry": skv.Idle,
        "accessor": skv.ClickThrough,
    }
    for kind, cls in Settings._classes.items():
        [role] = (role for role, base in roles.items() if issubclass(cls, base))
        if cls in (skv.Summary, skv.AdamD2Sum):
            kv._native.create_dense(kind, [1], np.zeros(1, np.float32), f'{{"type": "{kind}"}}')
        else:
            kv._native.create_sparse(kind, f'{{"dim": 2, "{role}": {{"type": "{kind}"}}}}')
        assert getattr(kv[kind].spec, role) == cls()
    assert set(Settings._classes) >= {*_native.optimizer_types, *_native.initializer_types}


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_optimizers_have_pytorchs_defaults(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    ours = dataclasses.asdict(getattr(skv, name)())
    del ours["weight_bounds"]
    assert ours == {setting: theirs[setting].default for setting in ours}


def test_reprs(kv):
    assert repr(kv) == "LargeScaleKV()"
    emb = kv.create_sparse("emb", 4, optimizer=skv.SGD(0.5))
    assert repr(emb) == "SparseVariable('emb', dim=4, optimizer=SGD(lr=0.5))"
    assert repr(skt.EmbeddingBag(emb, freeze=True)) == (
        f"EmbeddingBag({emb!r}, freeze=True, mode='mean')"
    )


@pytest.mark.parametrize("package", [skv, skt])
def test_every_public_name_has_a_docstring(package):
    for name in package.__all__:
        thing = getattr(package, name)
        members = vars(thing).items() if inspect.isclass(thing) else []
        methods = [m for n, m in members if not n.startswith("_") and inspect.isfunction(m)]
        for each in [thing, *methods]:
            assert each.__doc__ or each.__name__ == "extra_repr", each


def test_a_call_on_many_variables_refuses_stray_names_and_lists(kv):
    kv.create_sparse("emb", 1)
    with pytest.raises(skv.ArgumentError, match="'emv'"):
        kv.push({"emb": ([1], [[1]])}, lr={"emv": 0.5})
    for call in kv.pull, kv.push:
        with pytest.raises(skv.ArgumentTypeError, match="dict"):
            call(["emb"])
    assert len(kv["emb"]) == 0
