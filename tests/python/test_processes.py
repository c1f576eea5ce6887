"""Imports, exits, forks, signals and terminals, each in a process of its own."""

import os
import pty
import signal
import socket
import subprocess
import sys
import threading

import pytest

import sparsekv as skv
from support import PLAIN_SGD, ROOT, Servers, contents, python_command, run, run_python, started


def test_the_package_needs_only_numpy():
    code = """
        import sys
        before = set(sys.modules)
        import sparsekv
        added = {name.split(".")[0] for name in set(sys.modules) - before}
        print(*sorted(added - sys.stdlib_module_names))
    """
    assert run_python(code).stdout.split() == ["numpy", "sparsekv"]


def test_the_command_is_inside_the_package():
    assert run([sys.executable, "-m", "sparsekv", "--version"]).stdout.split() == [
        "sparsekv",
        skv.__version__,
    ]
    run([sys.executable, "-m", "sparsekv", "nonsense"], status=2)


@pytest.mark.parametrize("first", ["sparsekv", "torch, grpc, google.protobuf.descriptor_pb2"])
def test_any_import_order_and_an_exit_without_close(first, servers, client, tmp_path):
    code = f"""
        import sys, threading, {first}
        import sparsekv as skv, torch, grpc, google.protobuf.descriptor_pb2 as messages
        stores = [skv.LargeScaleKV(sys.argv[1], durability="none"), skv.connect(sys.argv[2])]
        for kv in stores:
            emb = kv.create_sparse("emb", 1, optimizer=skv.SGD(1), initializer=skv.Constant(0))
            emb.push(torch.tensor([5]), torch.ones(1, 1))
        assert messages.FileDescriptorProto(name="a").SerializeToString()
        with grpc.insecure_channel(sys.argv[2].split(",")[0]) as channel:
            assert channel.unary_unary("/sparsekv.v1.ParameterServer/Hello")(b"")

        def pull_for_ever(emb):
            while True:
                try:
                    emb.pull(range(1000))
                except skv.Error:
                    pass
        for kv in stores:
            threading.Thread(target=pull_for_ever, args=[kv["emb"]], daemon=True).start()
    """
    assert run_python(code, tmp_path / "data", servers.addresses).stderr == ""
    with skv.LargeScaleKV(tmp_path / "data") as kv:
        assert contents(kv["emb"]) == contents(client["emb"]) == {5: [-1]}


def test_forked_loader_workers_are_refused_and_harm_nothing(servers, client, tmp_path):
    code = """
        import sys, pickle, torch, sparsekv as skv
        stores = [skv.LargeScaleKV(sys.argv[1]), skv.connect(sys.argv[2])]
        options = dict(optimizer=skv.SGD(1), initializer=skv.Constant(0))
        tables = [kv.create_sparse("emb", 1, **options) for kv in stores]

        def in_worker(batch):
            calls = [lambda: tables[0].push([1], [1]), lambda: tables[1].pull([1]),
                     lambda: pickle.loads(pickle.dumps(stores[1])),
                     lambda: skv.LargeScaleKV(sys.argv[1] + "-child")]
            for call in calls:
                try:
                    call()
                    raise AssertionError("it worked")
                except skv.Error as error:
                    assert "spawn" in str(error), error
            for kv in stores:
                kv.close()
            assert skv.LargeScaleKV().create_sparse("own", 1, **options).pull(1) == 0
            return batch

        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=in_worker, multiprocessing_context="fork")
        for epoch in range(3):
            for keys in loader:
                for emb in tables:
                    emb.push(keys, [1])
    """
    run_python(code, tmp_path / "data", servers.addresses)
    with skv.LargeScaleKV(tmp_path / "data") as kv:
        assert contents(kv["emb"]) == contents(client["emb"]) == {key: [-3] for key in range(4)}


def test_a_forked_child_does_not_keep_its_dead_parents_directory_locked(tmp_path):
    code = """
        import os, sys, sparsekv as skv
        kv = skv.LargeScaleKV(sys.argv[1])
        kv.create_sparse("emb", 1).assign([5], [[2]])
        if os.fork() == 0:
            print("forked", flush=True)
            print(input(), flush=True)
            os._exit(0)
        os.wait()
    """
    with started(python_command(code, tmp_path), stdin=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == "forked\n"
        parent.kill()
        parent.wait()
        with skv.LargeScaleKV(tmp_path) as kv:
            assert contents(kv["emb"]) == {5: [2]}
        print("the child lives", file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "the child lives\n"


def test_a_waiting_call_releases_the_gil_and_ends_at_ctrl_c():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        code = f"""
            import sys, threading, sparsekv as skv
            threading.Thread(target=lambda: print(input(), flush=True)).start()
            try:
                skv.connect("127.0.0.1:{silent.getsockname()[1]}", timeout=3600)
            except KeyboardInterrupt:
                print("interrupted")
        """
        with started(python_command(code), stdin=subprocess.PIPE) as process, silent.accept()[0]:
            print("another thread ran", file=process.stdin, flush=True)
            assert process.stdout.readline() == "another thread ran\n"
            process.send_signal(signal.SIGINT)
            assert process.stdout.read() == "interrupted\n"


@pytest.mark.parametrize(("call", "label"), [("save_all", b"saving"), ("load_all", b"loading")])
def test_a_long_save_or_load_shows_progress_and_ends_at_ctrl_c(call, label, tmp_path):
    code = """
        import os, sys, numpy as np, sparsekv as skv
        kv = skv.LargeScaleKV()
        emb = kv.create_sparse("emb", 256, optimizer=skv.Adam())
        for keys in np.arange(400_000).reshape(40, -1):
            emb.assign(keys, np.zeros((keys.size, 256), np.float32))
        if sys.argv[1] == "load_all":
            errors = os.dup(2)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            kv.save_all(sys.argv[2])
            os.dup2(errors, 2)
        try:
            while True:
                getattr(kv, sys.argv[1])(sys.argv[2])
        except KeyboardInterrupt:
            print("interrupted with", len(emb) // 1000)
    """
    terminal, child_end = pty.openpty()
    with started(python_command(code, call, tmp_path / "save"), stderr=child_end) as process:
        os.close(child_end)
        shown = b""
        while label not in shown:
            shown += os.read(terminal, 1000)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "interrupted with 400\n"
    os.close(terminal)


def test_threads_lose_no_push(store):
    emb = store.create_sparse("emb", 1, **PLAIN_SGD)

    def push():
        for _ in range(200):
            emb.push([1, 2], [1, 1])

    threads = [threading.Thread(target=push) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert contents(emb) == {1: [-800], 2: [-800]}


def test_a_stock_grpc_client_creates_pushes_and_pulls(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ROOT / "rpc/wire/sparsekv/v1"]
    run([*protoc, f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}", "sparsekv.proto"])
    code = """
        import struct, sys, grpc, sparsekv_pb2 as pb, sparsekv_pb2_grpc
        stub = sparsekv_pb2_grpc.ParameterServerStub(grpc.insecure_channel(sys.argv[1]))
        stub.Create(pb.CreateRequest(variable="emb", spec='''{"dim": 2,
            "optimizer": {"type": "sgd", "lr": 0.5}, "initializer": {"type": "constant"}}'''))
        section = dict(variable="emb", key_count=2, columns=["weights"])
        keys = struct.pack("<2Q", 7, 9)
        grads = struct.pack("<4f", 1, 2, 3, 4)
        stub.Write(pb.WriteRequest(sections=[section], keys=keys, values=grads))
        print(struct.unpack("<4f", stub.Read(pb.ReadRequest(sections=[section], keys=keys)).values))
        assert "sparsekv" not in sys.modules
    """
    with Servers(tmp_path, 1) as server:
        assert (
            run_python(code, server.addresses, cwd=tmp_path).stdout == "(-0.5, -1.0, -1.5, -2.0)\n"
        )
