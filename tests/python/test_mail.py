"""Pipelines, federations, messages between trainers, and the monitor."""

import csv
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sparsekv as skv
import sparsekv.torch as skt
import trainer
from support import ROOT, cli, python_command, saved, started

HEAD = """
    import sys, numpy as np, torch, trainer, sparsekv as skv
    head = trainer.first_model()[1]
    optimizer = trainer.dense_optimizer("adagrad", head.parameters())
    with skv.HeterClient(skv.connect(sys.argv[1]), rank=1, timeout=float(sys.argv[2])) as pipeline:
        print("ready", flush=True)
        for number, arrays in pipeline:
            rows = torch.tensor(arrays["rows"], requires_grad=True)
            targets = torch.tensor(arrays["y"])
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(head(rows), targets).backward()
            optimizer.step()
            pipeline.send_backward(number, {"rows": rows.grad, "head": head.weight})
"""


def head_stage(servers, timeout):
    return started(python_command(HEAD, servers.addresses, timeout), cwd=ROOT / "tests" / "python")


def test_two_stages_match_one_process(servers, client):
    emb = client.create_sparse("emb", trainer.DIM, optimizer=trainer.SETTINGS["adagrad"])
    bag = skt.EmbeddingBag.from_pretrained(emb, trainer.first_model()[0].weight, freeze=False)
    optimizer = skt.SparseOptimizer(bag)
    with head_stage(servers, 60) as process:
        with skv.HeterClient(client, rank=0, in_flight=1) as pipeline:
            for step in range(trainer.STEPS):
                keys, targets = trainer.batch_of(step)
                pipeline.send_forward({"rows": (rows := bag(keys)), "y": targets})
                with pytest.raises(skv.FullError):
                    pipeline.send_forward({})
                arrays = pipeline.receive_backward().arrays
                rows.backward(torch.from_numpy(arrays["rows"]))
                optimizer.step()
        assert process.wait() == 0
    result = np.concatenate([emb.pull(range(trainer.ROWS)), arrays["head"]])
    error = abs(result - trainer.train_in_pytorch("adagrad")).max()
    print(f"the largest error is {error:.1e}")
    assert error < 1e-5


def test_a_dead_stage_is_reported_within_the_deadline(servers, client):
    with head_stage(servers, 4) as process:
        assert process.stdout.readline() == "ready\n"
        pipeline = skv.HeterClient(client, rank=0, timeout=4)
        process.kill()
    pipeline.send_forward({})
    # A wait that outlasted the deadline would be a DeadlineError.
    with pytest.raises(skv.UnavailableError, match="died or froze"), pipeline:
        pipeline.receive_backward()


def test_three_stages_with_several_workers_and_micro_batches(kv):
    def work(rank):
        with skv.HeterClient(kv, [2, 1, 2], rank=rank, in_flight=3) as pipeline:
            if pipeline.stage == 0:
                sent = {
                    pipeline.send_forward({"x": x}): x
                    for x in pipeline.get_heter_file_shard(range(5))
                }
                return sorted(
                    (sent[n], int(a["x"])) for n, a in [pipeline.receive_backward() for _ in sent]
                )
            for forward, (number, arrays) in iter(pipeline.receive, None):
                if forward and pipeline.stage == 1:
                    pipeline.send_forward({"x": arrays["x"] + 1}, number)
                else:
                    pipeline.send_backward(number, {"x": arrays["x"] * 10})
        return None

    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(work, range(5)))
    assert results[:2] == [[(0, 100), (1, 200), (2, 300)], [(3, 400), (4, 500)]]


def test_a_full_mailbox_and_an_early_leaver_stop_nobody(kv):
    def work(rank):
        large = {"x": np.zeros(15 << 20, np.uint8)}
        with skv.HeterClient(kv, [2, 1], rank=rank) as pipeline:
            if pipeline.stage == 0:
                return len([pipeline.send_forward(large) for _ in range(4)])
            return len([pipeline.send_backward(number, large) for number, _ in pipeline])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [4, 4, 8]


def test_stopping_one_stage_stops_all(kv):
    first, middle, last = (skv.HeterClient(kv, [1, 1, 1], rank=rank) for rank in range(3))
    with first, middle, last:
        first.send_forward({})
        middle.stop()
        assert list(last) == [] and not last.is_running()
        with pytest.raises(skv.Error, match="rank 1 has stopped"):
            first.receive_backward()


def test_rounds_outlast_a_silent_client_and_a_restart(servers, client):
    coordinator = skv.FLCommunicator(client, 2)
    coordinator.start_coordinator()
    with ThreadPoolExecutor(2) as pool, coordinator, skv.FLCommunicator(client, 2, 0) as first:
        silent = skv.FLCommunicator(client, 2, 1)
        silent.start()
        told = pool.submit(first.report, {"loss": 1})
        while not (reports := coordinator.query_fl_clients_info(timeout=0.1)):
            pass
        assert reports == {0: {"loss": 1}}
        with pytest.raises(skv.ArgumentError, match="client 1"):
            coordinator.save_fl_strategy({0: "wait", 1: "join"})
        coordinator.save_fl_strategy({0: skv.FLStrategy("wait", 7, [1])})
        assert told.result() == ("wait", 7, [1])

        with skv.FLCommunicator(client, 2, 1) as back:
            answers = [
                pool.submit(each.report, each.client_id, timeout=60) for each in (first, back)
            ]
            servers[0].kill()
            servers[0].start()
            assert coordinator.query_fl_clients_info() == {0: 0, 1: 1}
            coordinator.save_fl_strategy({0: "join", 1: "finish"})
            assert [each.result().next_state for each in answers] == ["join", "finish"]


def test_a_monitor_hands_over_values_and_keeps_an_error(kv):
    kv.create_dense("w", [1, 2])
    seen = queue.Queue()
    with skv.Monitor(kv, {"w": None, "emb": [5]}, seen.put, every=0.01):
        values = seen.get(timeout=60)
        assert (values["w"].tolist(), values["emb"]) == ([1, 2], None)
        kv.create_sparse("emb", 1, initializer=skv.Constant(3))
        while (rows := seen.get(timeout=60)["emb"]) is None:
            pass
        assert rows.tolist() == [[3]]
    failed = queue.Queue()
    with (
        pytest.raises(ZeroDivisionError),
        skv.Monitor(kv, ["w"], lambda _: failed.put(1) or 1 / 0, every=0.01),
    ):
        failed.get(timeout=60)


def test_train_dumps_predictions(tmp_path):
    def dump(*flags):
        cli("train", data, "--ignore", "id", "--dump-fields", tmp_path / "out.csv", *flags)
        with open(tmp_path / "out.csv", newline="") as file:
            return list(csv.DictReader(file))

    data = tmp_path / "clicks.csv"
    data.write_text("id,label,f\n" + "".join(f'"=a,""{i}",{i % 2},{i % 4}\n' for i in range(2000)))
    rows = dump()
    assert [row["id"] for row in rows] == [str(i + 1) for i in range(2000)]
    assert all(abs(float(row["prediction"]) - int(row["label"])) < 0.5 for row in rows)
    assert sorted(row["held_out"] for row in rows[:10]) == [*"000000000", "1"]
    sample = dump("--id-column", "ID", "--dump-interval", 10)
    assert 150 < len(sample) < 250 and all(row["id"].startswith("'=a,\"") for row in sample)


def test_train_gives_rare_ids_more_weight(tmp_path):
    def moved(*flags):
        rule = ["--model", "lr", "--optimizer", "sgd,lr=1", "--min-count", 1, "--epochs", 1]
        cli("train", data, *rule, "--save", tmp_path / "save", *flags)
        return max(row[0] for row in saved(tmp_path / "save", "features").values())

    data = tmp_path / "clicks.csv"
    data.write_text("label,a,b\n1,x,\n")
    assert moved("--rare-below", 5, "--rare-ratio", 20) / moved() == pytest.approx(
        np.log(np.e + 20), rel=0.03
    )
    assert moved("--rare-below", 5, "--rare-column", "b") == moved()
    assert "--min-count" in cli("train", data, "--rare-below", 5, status=1).stderr
