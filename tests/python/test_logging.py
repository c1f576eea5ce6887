"""Background errors, which no call can raise, reach `logging` and the statistics."""

import logging
import queue
import re

import pytest

import sparsekv as skv
from sparsekv import _native
from support import Servers, contents, run_python, wait_until


class Records(logging.Handler):
    def __init__(self):
        super().__init__()
        self.queue = queue.Queue()

    def emit(self, record):
        self.queue.put(record)

    def next_with(self, phrase):
        while phrase not in (record := self.queue.get(timeout=60)).getMessage():
            pass
        return record


@pytest.fixture
def records():
    logger, handler = logging.getLogger("sparsekv"), Records()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)


def fail_a_recovery_point(kv, directory):
    """Makes the recovery point that follows a drop fail. Returns the directory that blocks it."""
    kv.create_sparse("emb", 1).assign([1], [[2]])
    kv.create_sparse("old", 1)
    (obstacle := directory / "recovery.tmp").mkdir()
    kv.drop("old")
    return obstacle


def test_a_failing_recovery_point_is_logged_counted_and_retried(records, tmp_path):
    with skv.LargeScaleKV(tmp_path) as kv:
        assert kv.stats().background_errors == {}
        obstacle = fail_a_recovery_point(kv, tmp_path)
        record = records.next_with("recovery point failed")
        assert record.levelno == logging.ERROR and str(obstacle) in record.getMessage()
        error = kv.stats().background_errors["recovery_point"]
        assert error.count >= 1 and error.ongoing and str(obstacle) in error.message

        obstacle.rmdir()
        assert records.next_with("recovery point works again").levelno == logging.INFO
        assert not kv.stats().background_errors["recovery_point"].ongoing
        assert '"old"' not in (tmp_path / "recovery.json").read_text()
        assert '"emb"' in (tmp_path / "recovery.json").read_text()
        assert contents(kv["emb"]) == {1: [2]}


def test_a_client_sees_its_servers_background_errors(tmp_path):
    with Servers(tmp_path, 1) as servers, skv.connect(servers.addresses) as kv:
        fail_a_recovery_point(kv, tmp_path / "server-0")
        wait_until(lambda: kv.stats().background_errors)
        assert servers.addresses in kv.stats().background_errors["recovery_point"].message


def test_a_stuck_handler_stops_nobody_and_hears_how_many_messages_it_missed(records, kv):
    with records.lock:
        for _ in range(2500):
            _native.log(_native.LogLevel.warning, b"\xff" + b"x" * 5000)
        kv.create_sparse("emb", 1).push([1], [1])
    kv.close()
    messages = [record.getMessage() for record in records.queue.queue]
    dropped = sum(map(int, re.findall(r"(\d+) messages were dropped", " ".join(messages))))
    assert dropped >= 500 and messages.count("\\xff" + "x" * 4095) == 2500 - dropped


@pytest.mark.parametrize("ending", ["", "kv.close(); os._exit(0)"])
def test_the_last_messages_of_a_parent_and_its_child_arrive_once(ending):
    code = f"""
        import logging, os, queue, sys, sparsekv as skv
        from logging.handlers import QueueHandler
        from sparsekv._native import LogLevel, log
        logging.basicConfig(stream=sys.stdout, format="%(name)s %(message)s")
        kv = skv.LargeScaleKV()
        log(LogLevel.error, b"before the fork")
        if os.fork() == 0:
            logging.getLogger().addHandler(QueueHandler(heard := queue.Queue()))
            own = skv.LargeScaleKV()
            log(LogLevel.error, b"from the child")
            heard.get(timeout=60)
            os._exit(0)
        os.wait()
        log(LogLevel.error, b"at the end")
        {ending}
    """
    lines = run_python(code, env={"PYTHONUNBUFFERED": "1"}).stdout.splitlines()
    assert sorted(lines) == [
        f"sparsekv {text}" for text in ("at the end", "before the fork", "from the child")
    ]


def test_a_background_save_that_fails_is_logged(tmp_path):
    code = """
        import resource, sys, sparsekv as skv
        kv = skv.LargeScaleKV()
        kv.create_sparse("emb", 1).assign([1], [[2]])
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        kv.save_all(sys.argv[1], attachment=bytes(200_000), wait=False)
    """
    assert f"the save to {tmp_path} failed" in run_python(code, tmp_path).stderr


def test_a_monitors_error_is_logged_when_it_happens(records, kv):
    monitor = skv.Monitor(kv, ["w"], lambda _: 1 / 0, every=0.01)
    monitor.start()
    assert records.next_with("monitor").exc_info[0] is ZeroDivisionError
    with pytest.raises(ZeroDivisionError):
        monitor.stop()
