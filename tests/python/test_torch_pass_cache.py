"""The pass cache beside saves, loads, shrinks and exits. test_strategies.py has its arithmetic."""

import contextlib
import gc
import sys
import threading

import numpy as np
import pytest
import torch

import sparsekv as skv
import sparsekv.torch as skt
from sparsekv import fleet
from sparsekv._native import WriteKind
from sparsekv._rows import Write
from support import PLAIN_SGD, Servers, contents, run_python, saved


class Training:
    """A table of dim 1. Each step subtracts its gradient from the rows of keys 1 and 2."""

    def __init__(self, store, **spec):
        self.emb = store.create_sparse("emb", 1, **PLAIN_SGD | spec)
        self.module = skt.Embedding(self.emb)
        self.optimizer = skt.SparseOptimizer(self.module)

    def passes(self, count=1):
        return skt.PassCache(self.module).passes(range(count), lambda _: [1, 2])

    def step(self, gradient=1.0):
        (gradient * self.module(torch.tensor([1, 2]))).sum().backward()
        self.optimizer.step()


def both(value):
    return {1: [value], 2: [value]}


def test_a_row_that_expires_during_a_pass_has_its_trained_value(store):
    training = Training(store, expiry=skv.Idle(2))
    training.emb.assign([1, 2], [[100], [100]])
    for _ in training.passes():
        training.step()
        assert sum(training.emb.shrink() for _ in range(2)) == 2
    assert contents(training.emb) == both(99)


@pytest.mark.parametrize("applied", [False, True])
@pytest.mark.parametrize("cut_short", [KeyboardInterrupt, skv.UnavailableError, None])
@pytest.mark.parametrize("nth_write", [1, 2])
def test_a_write_back_that_is_cut_short_is_applied_once(
    store, monkeypatch, applied, cut_short, nth_write
):
    """With cut_short=None, a signal handler interrupts the write, writes back and returns."""
    training = Training(store)
    cache = skt.PassCache(training.module)
    write, attempts = store._rows.write, []

    def interrupted_write(ops, once_as):
        attempts.append(lambda: write(ops, once_as))
        if len(attempts) != nth_write:
            return write(ops, once_as)
        if applied:
            write(ops, once_as)
        # Another trainer changes the same rows, so their values cannot tell what was applied.
        write([Write(WriteKind.add, "emb", np.array([1, 2]), {"weights": [[-0.75], [0.75]]})])
        if cut_short:
            raise cut_short()
        cache.flush()
        return write(ops, once_as)

    monkeypatch.setattr(store._rows, "write", interrupted_write)
    for _ in cache.passes([0], lambda _: [1, 2]):
        training.step()
        with pytest.raises(cut_short) if cut_short else contextlib.nullcontext():
            cache.flush()
        training.step()
    attempts[nth_write - 1]()  # The abandoned write reaches the store late.
    assert contents(training.emb) == {1: [-2.75], 2: [-1.25]}
    assert store.stats().variables["emb"].steps == 2


def test_a_signal_handler_that_writes_back_during_the_copy_doubles_nothing(kv, monkeypatch):
    training = Training(kv)
    cache = skt.PassCache(training.module)

    def signal_arrives(dtype):
        monkeypatch.undo()
        cache.flush()
        assert contents(training.emb) == both(-1)
        return torch.finfo(dtype)

    for _ in cache.passes([0], lambda _: [1, 2]):
        training.step()
        # A write-back calls finfo after it has computed the changes, and before it sends them.
        monkeypatch.setattr(torch, "finfo", signal_arrives)
        cache.flush()
        assert torch.finfo is not signal_arrives
    assert contents(training.emb) == both(-1)


@pytest.mark.parametrize("next_use", ["save", "lookup", "pass", "close"])
def test_a_pass_that_is_refused_after_a_break_is_sent_later(tmp_path, monkeypatch, next_use):
    def refuse(ops, once_as):
        raise skv.UnavailableError

    with skv.LargeScaleKV(tmp_path / "data") as kv:
        training = Training(kv)
        use = {
            "save": lambda: kv.save_all(tmp_path / "save"),
            "lookup": lambda: training.module(torch.tensor([1])),
            "pass": lambda: list(training.passes()),
            "close": kv.close,
        }[next_use]
        printed = []
        with monkeypatch.context() as patch:
            patch.setattr(sys, "unraisablehook", lambda caught: printed.append(caught.exc_type))
            for _ in training.passes():
                training.step()
                patch.setattr(kv._rows, "write", refuse)
                break
            gc.collect()
            assert printed == [skv.UnavailableError]
            if next_use != "close":
                with pytest.raises(skv.UnavailableError):
                    use()
        use()
        assert next_use == "close" or contents(training.emb) == both(-1)
    assert saved(tmp_path / "data") == both(-1)


def test_a_drop_discards_a_write_back_that_failed(kv, monkeypatch):
    training = Training(kv)
    write = kv._rows.write

    def refuse_steps(ops, once_as):
        if not ops[0].keys.size:
            raise skv.UnavailableError
        write(ops, once_as)

    monkeypatch.setattr(kv._rows, "write", refuse_steps)
    # Leaving the loop must not send the steps of a variable that is gone.
    for _ in training.passes():
        training.step()
        kv.drop("emb")


def test_a_weight_beyond_float16_does_not_block_later_write_backs(kv):
    training = Training(kv, dtype="float16")
    cache = skt.PassCache(training.module)
    for _ in cache.passes([0], lambda _: [1, 2]):
        training.step(-1e5)
        cache.flush()
        training.step(-1e5)
    assert contents(training.emb) == both(65504)


@pytest.mark.parametrize("gradient", [1e20, 3e38])
@pytest.mark.parametrize(
    "rule",
    [skv.Adagrad(0.1), skv.RowwiseAdagrad(0.1), skv.Adam(), skv.AdamW(), skv.SGD(2, 0.9)],
    ids=repr,
)
def test_an_overflow_leaves_finite_rows_as_in_the_store(kv, rule, gradient):
    results = []
    for cached in (False, True):
        training = Training(kv, optimizer=rule)
        for _ in training.passes() if cached else [0]:
            for each in (1.0, gradient, gradient, 1.0):
                training.step(each)
        results.append(training.emb.pull([1, 2], columns=kv.stats().variables["emb"].columns))
        kv.drop("emb")
    for name, values in results[1].items():
        assert np.isfinite(values).all()
        np.testing.assert_allclose(values, results[0][name], rtol=1e-4, atol=1e-6, err_msg=name)


def on_another_thread(kv, path):
    thread = threading.Thread(target=kv.save_all, args=[path])
    thread.start()
    thread.join()


def through_a_dump(kv, path):
    kv["emb"].dump(file := path.with_suffix(".csv"))
    with skv.LargeScaleKV() as other:
        other.load_file("emb", file)
        other.save_all(path)


SAVES = {
    "save_checkpoint": lambda kv, path: skt.save_checkpoint(kv, path, {}),
    "save": lambda kv, path: kv.save("emb", path),
    "wait=False": lambda kv, path: kv.save_all(path, wait=False).result(),
    "communicator": lambda kv, path: skv.Communicator(kv).save_all(path),
    "thread": on_another_thread,
    "dump": through_a_dump,
}


@pytest.mark.parametrize("save", SAVES)
def test_a_save_inside_a_pass_has_its_training(kv, tmp_path, save):
    training = Training(kv)
    for _ in training.passes():
        training.step()
        SAVES[save](kv, tmp_path / "ckpt")
        training.step()
    assert saved(tmp_path / "ckpt") == both(-1)
    assert contents(training.emb) == both(-2) and kv.stats().variables["emb"].steps == 2


def test_a_fleet_saves_and_loads_inside_a_clients_pass(servers, client, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSEKV_SERVERS", servers.addresses)
    training = Training(client)
    fleet.init()
    try:
        for _ in training.passes():
            training.step()
            fleet.save_model("ckpt")
            training.step(10)
            fleet.init_model("ckpt")
    finally:
        fleet.stop()
    assert saved(tmp_path / "ckpt") == contents(training.emb) == both(-1)


def test_a_checkpoint_inside_a_pass_has_the_optimizers_step(kv, tmp_path):
    training = Training(kv)
    for _ in training.passes():
        training.step()
        skt.save_checkpoint(kv, tmp_path, training.optimizer.state_dict())
    # It would warn of a step that differs from the variable's.
    training.optimizer.load_state_dict(skt.load_checkpoint(kv, tmp_path))


LOADS = {
    "load_checkpoint": lambda kv, path: skt.load_checkpoint(kv, path),
    "load": lambda kv, path: kv.load("emb", path),
    "load_file": lambda kv, path: kv.load_file("emb", path / "emb.csv"),
}


@pytest.mark.parametrize("steps_after", [0, 1])
@pytest.mark.parametrize("load", LOADS)
def test_a_pass_and_the_next_go_on_from_a_load(kv, tmp_path, load, steps_after):
    training = Training(kv)
    training.emb.assign([1, 2], [[100], [100]])
    skt.save_checkpoint(kv, tmp_path, {})
    training.emb.dump(tmp_path / "emb.csv")
    training.emb.assign([1, 2], [[7], [7]])
    for number in training.passes(2):
        if number == 0:
            training.step(10)
            LOADS[load](kv, tmp_path)
            for _ in range(steps_after):
                training.step()
        else:
            assert training.module(torch.tensor(1)).item() == 100 - steps_after
    assert contents(training.emb) == both(100 - steps_after)
    assert kv.stats().variables["emb"].steps == steps_after


def test_a_load_that_fails_or_lacks_the_variable_costs_the_pass_nothing(kv, tmp_path):
    kv.create_sparse("other", 1)
    kv.save_all(tmp_path / "other")
    training = Training(kv)
    for _ in training.passes():
        training.step()
        with pytest.raises(skv.Error):
            kv.load_all(tmp_path / "absent")
        training.step()
        kv.load_all(tmp_path / "other")
        training.step()
    assert contents(training.emb) == both(-3)


def test_a_load_inside_a_pass_cures_a_server_that_lost_rows(tmp_path, caplog):
    with Servers(tmp_path, 1, "--durability=none") as servers, skv.connect(servers.addresses) as kv:
        training = Training(kv)
        training.emb.assign([1, 2], [[100], [100]])
        kv.save_all("ckpt")
        for _ in training.passes():
            training.step(10)
            servers[0].kill()
            servers[0].start()
            with pytest.raises(skv.Error):
                kv.save_all("ckpt")
            kv.load_all("ckpt")
            training.step()
        assert contents(training.emb) == both(99)
    assert "could not write back" in caplog.text


def test_a_variable_that_is_replaced_inside_a_pass_gets_no_stale_change(kv):
    training = Training(kv)
    for _ in training.passes():
        training.step()
        kv.drop("emb")
        kv.create_sparse("emb", 2)
        with pytest.raises(skv.ArgumentError, match="replaced during the pass"):
            training.step()
    assert len(kv["emb"]) == 0


def test_an_exception_or_a_close_writes_the_pass_back(tmp_path):
    with skv.LargeScaleKV(tmp_path) as kv:
        training = Training(kv)
        with pytest.raises(ZeroDivisionError):
            for _ in training.passes():
                training.step()
                raise ZeroDivisionError
        assert contents(training.emb) == both(-1)
        next(passes := training.passes())
        training.step()
    passes.close()
    assert saved(tmp_path) == both(-2)


def test_an_exit_writes_the_pass_back(tmp_path):
    code = """
        import sys, torch, sparsekv as skv, sparsekv.torch as skt
        kv = skv.LargeScaleKV(sys.argv[1])
        emb = kv.create_sparse("emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0))
        optimizer = skt.SparseOptimizer(module := skt.Embedding(emb))
        passes = skt.PassCache(module).passes(range(3), lambda _: [1, 2])
        for _ in passes:
            module(torch.tensor([1, 2])).sum().backward()
            optimizer.step()
            break
    """
    assert run_python(code, tmp_path).stderr == ""
    assert saved(tmp_path) == both(-1)


def test_saves_on_another_thread_double_no_step(kv, tmp_path):
    training, done = Training(kv), threading.Event()
    training.step()

    def save():
        while not done.is_set():
            kv.save_all(tmp_path)

    (thread := threading.Thread(target=save)).start()
    try:
        for _ in training.passes(10):
            for _ in range(50):
                training.step()
    finally:
        done.set()
        thread.join()
    assert contents(training.emb) == both(-501) and kv.stats().variables["emb"].steps == 501
