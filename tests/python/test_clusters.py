"""Trainers and servers as real processes."""

import contextlib
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import sparsekv as skv
import sparsekv.torch as skt
import trainer
from support import (
    COMMAND,
    PLAIN_SGD,
    ROOT,
    Server,
    Servers,
    contents,
    isolated,
    python_command,
    run,
    started,
)

TRAINER = ROOT / "tests/python/trainer.py"


def torch_job(tmp_path, trainers, *flags, midway=None):
    """Runs trainer.py on two servers, and returns the table and the head."""
    tmp_path.mkdir()
    with Servers(tmp_path, 2) as servers, contextlib.ExitStack() as stack:
        env = {"SPARSEKV_SERVERS": servers.addresses, "WORLD_SIZE": str(trainers)}
        processes = [
            stack.enter_context(
                started(
                    [sys.executable, TRAINER, *flags], env | {"RANK": str(r)}, stdin=subprocess.PIPE
                )
            )
            for r in range(trainers)
        ]
        assert processes[0].stdout.readline() == "midway\n"
        if midway:
            midway(servers)
        processes[0].stdin.close()
        result = json.loads(processes[0].stdout.read())
        assert [process.wait() for process in processes] == [0] * trainers
        return np.array(result)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize("trainers", [2, 4])
def test_sync_matches_one_process_and_survives_a_restart(
    tmp_path, trainers, optimizer, record_property
):
    def restart_each(servers):
        for server in servers:
            server.kill()
            server.start()

    expected = trainer.train_in_pytorch(optimizer)
    calm = torch_job(tmp_path / "calm", trainers, optimizer)
    record_property("error", float(np.abs(calm - expected).max()))
    assert np.abs(calm - expected).max() < 1e-5
    disturbed = torch_job(tmp_path / "disturbed", trainers, optimizer, midway=restart_each)
    assert disturbed.tolist() == calm.tolist()


def test_torchrun_with_ddp_resumes_bit_identically(tmp_path, record_property):
    results = []
    for fate in ("lives", "dies"):
        (tmp_path / fate).mkdir()
        with Servers(tmp_path / fate, 2) as servers:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
            rendezvous = [
                "--rdzv-backend=c10d",
                "--rdzv-endpoint=127.0.0.1:0",
                "--local-addr=127.0.0.1",
            ]
            lines = run(
                [
                    *torchrun,
                    "--max-restarts=1",
                    *rendezvous,
                    TRAINER,
                    "adagrad",
                    "--ddp",
                    f"--{fate}",
                ],
                env={"SPARSEKV_SERVERS": servers.addresses},
            ).stdout.splitlines()
        assert ("resumed at 60" in lines) == (fate == "dies")
        results.append(json.loads(lines[-1]))
    error = np.abs(results[0] - trainer.train_in_pytorch("adagrad")).max()
    record_property("error", float(error))
    assert error < 1e-5
    assert results[1] == results[0]


@pytest.mark.parametrize("mode", ["sync", "async", "half_async", "geo"])
def test_a_trainer_that_dies_is_named_within_the_deadline(servers, client, mode):
    code = """
        import sys, sparsekv as skv
        kv = skv.connect(sys.argv[1])
        comm = skv.Communicator(kv, sys.argv[2], rank=1, world_size=2, timeout=3)
        comm.start()
        print(flush=True)
        input()
    """
    emb = client.create_sparse("emb", 1)
    with (
        started(python_command(code, servers.addresses, mode), stdin=subprocess.PIPE) as other,
        skv.Communicator(client, mode, rank=0, world_size=2, timeout=30) as comm,
    ):
        other.stdout.readline()
        other.kill()
        # The death must be noticed before the timeout, which would give a TimeoutError.
        with pytest.raises(ConnectionError, match="trainer 1 died"):
            while True:
                comm.push({emb.name: ([1], [1])})
                comm.step()


@pytest.mark.parametrize(
    "start",
    [
        'comm = skv.Communicator(skv.connect(), "async"); comm.start()',
        'global comm; comm = skv.Communicator(skv.connect(), "async"); comm.start()',
        'skv.fleet.init(); comm = skv.fleet.init_worker("async")',
    ],
    ids=["local", "global", "fleet"],
)
@pytest.mark.parametrize(
    ("ending", "failure"),
    [
        ("pass", None),
        ("sys.exit(0)", None),
        ("sys.exit(1)", "it exited with status 1"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_only_an_exit_with_status_0_leaves_the_group(servers, client, start, ending, failure):
    code = f"""
        import sys, sparsekv as skv
        def main():
            {start}
            comm["emb"].push([1], [1])
            {ending}
        main()
    """
    env = {"SPARSEKV_SERVERS": servers.addresses, "RANK": "1", "WORLD_SIZE": "2"}
    emb = client.create_sparse("emb", 1, **PLAIN_SGD)
    with skv.Communicator(client, "async", rank=0, world_size=2) as comm:
        run(python_command(code), status=int(bool(failure)), env=env)
        if failure is None:
            comm.barrier()
            assert contents(emb) == {1: [-1]}
        else:
            with pytest.raises(skv.Error, match=f"trainer 1 failed: {failure}"):
                comm.barrier()


def test_ctrl_c_ends_a_wait_for_another_trainer(servers, client):
    code = """
        import sys, sparsekv as skv
        with skv.Communicator(skv.connect(sys.argv[1]), rank=1, world_size=2, timeout=3600) as comm:
            try:
                comm.send(0, b"waiting", tag=-7)
                comm.step()
            except KeyboardInterrupt:
                print("interrupted")
    """
    with (
        skv.Communicator(client, rank=0, world_size=2) as comm,
        started(python_command(code, servers.addresses)) as other,
    ):
        assert comm.receive() == (1, -7, b"waiting")
        with pytest.raises(TimeoutError):
            comm.receive(timeout=0.2)
        other.send_signal(signal.SIGINT)
        assert other.stdout.read() == "interrupted\n"
        with pytest.raises(skv.Error, match="trainer 1 failed: interrupted"):
            comm.step()


def test_paddles_parameter_calls(kv):
    with skv.Communicator(kv, "geo") as comm:
        assert repr(comm) == "Communicator(mode='geo', rank=0, world_size=1)"
        w = comm.create_dense("w", np.zeros((2, 2)), optimizer=skv.SGD(1))
        comm.create_sparse("emb", 2)
        assert comm.init_params({"w": np.eye(2)})["w"].tolist() == [[1, 0], [0, 1]]
        w.push(np.eye(2))
        assert (comm.pull_dense()["w"].sum(), kv["w"].pull().sum()) == (0, 2)
        assert (comm.recv()["w"].sum(), kv["w"].pull().sum()) == (0, 0)
        comm.push_sparse_param("emb", [[1, 2], [3, 4]])
        assert comm.is_running()
    assert not comm.is_running()
    assert contents(comm["emb"]) == {0: [1, 2], 1: [3, 4]}


def test_several_ranks_without_a_communicator_get_one_warning(kv, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    module = skt.Embedding(kv.create_sparse("emb", 1))
    optimizer = skt.SparseOptimizer(module)
    with pytest.warns(UserWarning, match="not averaged") as caught:
        for _ in range(3):
            module(torch.tensor([1])).sum().backward()
            optimizer.step()
    assert len(caught) == 1


def test_a_sync_communicator_shares_an_overflow(tmp_path):
    code = """
        import torch, sparsekv as skv, sparsekv.torch as skt
        with skv.Communicator(skv.connect()) as comm:
            emb = comm.create_sparse("emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0))
            module, scaler = skt.Embedding(emb), torch.amp.GradScaler("cpu", init_scale=8)
            optimizer = skt.SparseOptimizer(module)
            for factor in (1, torch.inf if comm.rank else 1, 1):
                scaler.scale(factor * module(torch.tensor([1])).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
            print(emb.pull(1).item(), scaler.get_scale())
    """
    lines = run(
        [COMMAND, "launch", "--trainers=2", "--", *python_command(code)]
    ).stdout.splitlines()
    assert sorted(lines) == ["[trainer 0] -2.0 4.0", "[trainer 1] -2.0 4.0"]


FLEET_PROGRAM = """
    import sys, numpy as np, sparsekv as skv
    from sparsekv import fleet
    fleet.init(timeout=float(sys.argv[2]))
    if fleet.is_server():
        fleet.init_server(sys.argv[1] + "/data", memory="32MiB", save_root=sys.argv[1])
        assert fleet.util.all_reduce(fleet.server_index(), "max", "server") == 1
    assert fleet.util.all_gather(fleet.is_server(), "all") == [False, False, True, True]
    if fleet.is_server():
        fleet.run_server()
    else:
        comm, rank = fleet.init_worker("sync"), fleet.worker_index()
        assert (fleet.worker_num(), fleet.is_worker()) == (2, True)
        assert fleet.is_first_worker() == (rank == 0)
        assert fleet.util.get_file_shard("abc"[i] for i in range(3)) == [["a", "b"], ["c"]][rank]
        assert fleet.util.all_reduce([2**60, rank]).tolist() == [2**61, 1]
        assert fleet.util.all_reduce(np.float32(rank - 0.5), "min") == -0.5
        fleet.util.barrier()
        assert sys.argv[3] == "succeeds" or not rank, "a bug"
        emb = comm.create_sparse("emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0))
        emb.push([1], [2 + 2 * rank])
        for _ in range(1 + 3 * rank):
            comm.step()
        fleet.save_model("save")
        comm.step()
        emb.erase([1])
        fleet.init_model("save")
        fleet.util.print_on_rank(emb.pull(1).item(), 1)
    fleet.stop()
"""


@pytest.mark.parametrize("outcome", ["succeeds", "fails"])
def test_one_program_under_paddles_variables(tmp_path, outcome):
    addresses = []
    for server in [Server(), Server()]:
        addresses.append(server.address)
        server.kill()
    shared = {"PADDLE_PSERVERS_IP_PORT_LIST": ",".join(addresses), "PADDLE_TRAINERS_NUM": "2"}
    roles = [{"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": str(rank)} for rank in range(2)]
    roles += [
        {"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.2", "PADDLE_PORT": address.split(":")[1]}
        for address in addresses
    ]
    command = python_command(FLEET_PROGRAM, tmp_path, 60 if outcome == "succeeds" else 12, outcome)
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started(command, shared | r, stderr=subprocess.PIPE)) for r in roles
        ]
        outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
        statuses = [process.returncode for process in processes]
    if outcome == "succeeds":
        assert (statuses, outputs) == ([0] * 4, ("", "-3.0\n", "", "")), errors
    else:
        assert statuses == [1] * 4
        assert all("a bug" in error for error in errors), errors


def test_a_lone_worker_needs_no_servers_and_a_bad_variable_is_named(monkeypatch):
    skv.fleet.init()
    try:
        assert skv.fleet.init_worker().create_sparse("emb", 1).pull([1]).shape == (1, 1)
        assert skv.fleet.util.all_gather({"a": 1}, "all") == [{"a": 1}]
    finally:
        skv.fleet.stop()
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(ValueError, match=r"RANK.*first"):
        skv.fleet.init()


def test_a_client_may_idle_for_longer_than_its_deadline(servers):
    with skv.connect(servers.addresses, timeout=4) as kv, skv.Communicator(kv) as comm:
        time.sleep(4.5)  # The idling is what is tested.
        comm.create_sparse("emb", 1).push([1], [1])
        comm.step()
        assert kv.size("emb") == 1


def test_ray_restarts_a_killed_server_and_no_push_is_lost(tmp_path):
    job = isolated([sys.executable, ROOT / "tests/python/ray_job.py", tmp_path])
    assert run(job, env={"HOME": str(tmp_path)}).stdout.endswith("no push was lost\n")
