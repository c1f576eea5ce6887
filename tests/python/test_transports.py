"""Open streams, shared memory and Unix sockets."""

import os
import re
import socket
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pytest

import sparsekv as skv
from support import COMMAND, PLAIN_SGD, Server, cli, contents, python_command, run_python, started

EXCHANGE = "/sparsekv.v1.ParameterServer/Exchange"


def shared_regions(pid="self"):
    """The inodes of the shared memory that a process has mapped."""
    return set(re.findall(r"(\d+) +/memfd:sparsekv", Path(f"/proc/{pid}/maps").read_text()))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def server():
    yield (running := Server())
    running.kill()


def listening_on(path):
    return started([COMMAND, "serve", "--listen", f"unix://{path}"])


def train(store, name):
    """Small calls, calls that fill the shared memory, and calls of several pieces."""
    rng, pulled = np.random.default_rng(0), []
    emb = store.create_sparse(name, 32, initializer=skv.Constant(0.5))
    for count in 0, 1, 300, 9000, 40_000:
        keys = rng.integers(50_000, size=count)
        plan = store.plan([skv.Lookup(name, keys)])
        plan.push([rng.standard_normal((count, 32), np.float32)])
        emb.prefetch(keys)
        pulled += [plan.outputs[0], emb.pull(keys), emb.contains(keys + 1)]
    return b"".join(array.tobytes() for array in pulled)


def test_every_transport_gives_the_same_bits(kv, servers, tmp_path):
    expected = train(kv, "emb")
    with listening_on(tmp_path / "a b%20?#.sock") as process:
        address = process.stdout.readline().removeprefix("listening on ").rstrip()
        for addresses in servers.addresses, address:
            for shared in True, False:
                with skv.connect(addresses, shared_memory=shared) as client:
                    assert train(client, f"emb-{shared}") == expected
        assert "emb-True" in cli("inspect", address).stdout


def test_one_call_may_use_shared_memory_and_tcp_together(kv):
    """The second server's limit on open files leaves it no local channel."""
    limited = [
        "sh",
        "-c",
        'ulimit -n 31 && exec "$@"',
        "sh",
        COMMAND,
        "serve",
        "--listen=127.0.0.2:0",
    ]
    near = Server("--index=0", "--count=2")
    try:
        with (
            started([*limited, "--index=1", "--count=2"]) as far,
            skv.connect([near.address, far.stdout.readline().split()[-1]]) as client,
        ):
            assert train(client, "emb") == train(kv, "emb")
            eventually(
                lambda: client["emb"].pull(range(99)).size and shared_regions(near.process.pid)
            )
            assert not shared_regions(far.pid)
    finally:
        near.kill()


def test_only_the_two_processes_have_the_memory(server):
    code = """
        import os, sys, sparsekv as skv
        def has_memory():
            return "memfd:sparsekv" in open("/proc/self/maps").read()
        skv.connect(sys.argv[1], shared_memory=False).create_sparse("emb", 2).pull([1])
        assert not has_memory()
        emb = skv.connect(sys.argv[1])["emb"]
        while not (emb.pull([1]).size and has_memory()):
            pass
        if os.fork() == 0:
            os._exit(has_memory())
        assert os.wait()[1] == 0
        print("pulling", flush=True)
        while True:
            emb.pull([1])
    """
    with started(python_command(code, server.address)) as client:
        assert client.stdout.readline() == "pulling\n"
        eventually(lambda: shared_regions(client.pid) & shared_regions(server.process.pid))
        for pid in client.pid, server.process.pid:
            assert not any("memfd" in os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir())
    eventually(lambda: not shared_regions(server.process.pid))


def test_a_client_frees_the_memory_of_a_dead_server(server):
    with skv.connect(server.address) as client:
        emb = client.create_sparse("emb", 2)
        eventually(lambda: emb.pull([1]).size and shared_regions(server.process.pid))
        regions = shared_regions(server.process.pid)
        server.process.kill()
        eventually(lambda: not regions & shared_regions())


def test_calls_go_on_without_streams_once_the_server_has_no_more(server):
    def stay_open():
        yield b""
        done.wait()

    done = threading.Event()
    with grpc.insecure_channel(server.address) as channel:
        streams = [channel.stream_stream(EXCHANGE)(stay_open(), timeout=300) for _ in range(128)]
        try:
            assert all(next(stream) == b"" for stream in streams)
            with pytest.raises(grpc.RpcError, match="128 streams"):
                next(channel.stream_stream(EXCHANGE)(stay_open(), timeout=300))
            with skv.connect(server.address) as client:
                emb = client.create_sparse("emb", 1, **PLAIN_SGD)
                emb.push([1], [2])
                assert emb.pull([1]) == -2
            assert not shared_regions(server.process.pid)
        finally:
            done.set()


def test_an_idle_stream_takes_none_of_the_bytes_in_flight():
    small = Server("--in-flight=32MiB")
    try:
        with skv.connect(small.address, timeout=20, shared_memory=False) as client:
            emb = client.create_sparse("emb", 62)  # With its key, a row takes 256 bytes.
            emb.pull(range(4000))
            keys = np.arange((32 << 20) // 256 - 100)
            emb.push(keys, np.ones((len(keys), 62)))
            assert len(emb) == len(keys)
    finally:
        small.kill()


def test_the_server_trusts_nothing_in_the_memory(server):
    code = """
        import mmap, os, queue, socket, struct, sys, threading
        import grpc, numpy as np

        def varint(number):
            rest = varint(number >> 7) if number >= 128 else b""
            return bytes([number & 127 | 128 * bool(rest)]) + rest
        def field(number, data):
            return varint(number << 3 | 2) + varint(len(data)) + data
        def frame(shared_bytes):  # method, timeout_ms and shared_bytes.
            return field(3, b"Write") + b"\\x20\\xff\\x7f\\x40" + varint(shared_bytes)

        receiver, name = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), os.getpid()
        receiver.bind(f"\\0sparsekv-{name:016x}")
        frames = queue.Queue()
        channel = grpc.insecure_channel(sys.argv[1])
        replies = channel.stream_stream(sys.argv[2])(iter(frames.get, None), timeout=200)
        frames.put(struct.pack("<BQBQ", 9, name, 17, 1234))
        next(replies)
        secret, (descriptor, local), *_ = socket.recv_fds(receiver, 8, 2)
        frames.put(b"\\x48\\x01")  # took_channel.
        def exchange(message):
            os.write(local, message)
            return os.read(local, 8192)
        assert secret == struct.pack("<Q", 1234)
        try:
            os.ftruncate(descriptor, 0)
            sys.exit("the memory shrank")
        except PermissionError:
            memory = mmap.mmap(descriptor, 0)

        section = field(1, b"emb") + b"\\x10" + varint(4000) + field(3, b"weights")
        keys, ones = np.arange(4000).tobytes(), np.ones(4000, np.float32).tobytes()
        push = field(2, section) + field(14, keys) + field(15, ones)
        def spoil():  # Keeps turning the last gradient into NaN and back.
            while True:
                for value in np.nan, 1:
                    memory[len(push) - 4 : len(push)] = np.float32(value).tobytes()
        memory[: len(push)] = push
        threading.Thread(target=spoil, daemon=True).start()
        sys.setswitchinterval(1e-4)
        applied = 0
        for _ in range(300):
            applied += b"gradient" not in exchange(frame(len(push)))
        assert b"not a sparsekv" in exchange(frame(len(push) - 1))
        assert exchange(frame(len(memory) + 1)) == b""
        try:
            next(replies)
        except grpc.RpcError as error:
            print(applied, error.details())
        os._exit(sys.stdout.flush() or 0)
    """
    with skv.connect(server.address) as client:
        emb = client.create_sparse("emb", 1, **PLAIN_SGD)
        applied, error = run_python(code, server.address, EXCHANGE).stdout.split(maxsplit=1)
        assert "bytes of shared memory" in error
        assert contents(emb) == {key: [-int(applied)] for key in range(4000)}


def test_a_socket_is_taken_over_from_a_dead_server_only(tmp_path):
    path = tmp_path / "sparsekv.sock"
    refusal = ("serve", "--listen", f"unix://{path}")
    path.write_text("mine")
    assert "a file has that path" in cli(*refusal, status=1).stderr
    assert path.read_text() == "mine"
    path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with listening_on(path) as process:
        assert process.stdout.readline() == f"listening on unix://{path}\n"
        assert "another server" in cli(*refusal, status=1).stderr
        assert skv.connect(f"unix://{path}").variables() == []
        process.terminate()
        assert process.wait() == 0
    assert not path.exists()
    for address, phrase in (f"unix:///{'x' * 200}", "107 bytes"), ("unix://x", "unix:///PATH"):
        with pytest.raises(skv.ArgumentError, match=phrase):
            skv.connect(address)
