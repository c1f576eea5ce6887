"""Who can connect to a server, on which addresses, and how many at once."""

import contextlib
import os
import resource
import socket
import subprocess
import tempfile
import time

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import sparsekv as skv
from support import COMMAND, PLAIN_SGD, Server, isolated, python_command, run, run_python, started

STRANGER = 54321
HELLO = "/sparsekv.v1.ParameterServer/Hello"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="acts as another user, so run it as root")


@contextlib.contextmanager
def serving(*flags, host="127.0.0.2", open_files=None):
    """A server's process, whose standard error is a pipe, and its address."""

    def set_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)

    command = [COMMAND, "serve", f"--listen={host}:0", "--memory=32MiB", *flags]
    with started(command, stderr=subprocess.PIPE, preexec_fn=open_files and set_limit) as server:
        yield server, server.stdout.readline().split()[-1]


def await_log(server, phrase):
    assert any(phrase in line for line in server.stderr)


def dial(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)))


def need_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs the address ::1; turn IPv6 on for the loopback interface")


def as_stranger(code, *arguments):
    """A command that imports what it needs first, since the other user may not be able to."""
    imports = "import os, socket, sys, encodings.idna, grpc, sparsekv as skv"
    body = python_command(code)[-1]
    return python_command(f"{imports}\nos.setuid({STRANGER})\n{body}", *arguments)


def test_a_server_raises_its_soft_limit_on_open_files():
    with serving(open_files=(64, 512)) as (server, _):
        assert resource.prlimit(server.pid, resource.RLIMIT_NOFILE) == (512, 512)


def test_a_fleets_server_raises_it_too():
    code = """
        import resource
        from sparsekv import fleet
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 512))
        fleet.init()
        fleet.init_server(memory="32MiB")
        print(*resource.getrlimit(resource.RLIMIT_NOFILE))
    """
    env = {"SPARSEKV_ROLE": "server", "SPARSEKV_SERVERS": "127.0.0.2:0"}
    assert run_python(code, env=env).stdout.split() == ["512", "512"]


def test_more_clients_than_the_limit_on_open_files_come_and_go(tmp_path):
    flags = ["--dir", tmp_path / "data", "--save-root", tmp_path]
    with serving(*flags, open_files=(128, 128)) as (server, address), skv.connect(address) as kv:
        emb = kv.create_sparse("emb", 1, **PLAIN_SGD)
        for _ in range(2):
            with contextlib.ExitStack() as crowd:
                for _ in range(300):
                    crowd.enter_context(dial(address))
                # The server tells only a few refused clients at a time why, so try until we are
                # one.
                deadline, error = time.monotonic() + 60, ""
                while "ulimit -n" not in error:
                    assert time.monotonic() < deadline, error
                    with pytest.raises(skv.Error) as caught:
                        skv.connect(address, timeout=0.5)
                    error = str(caught.value)
                emb.push([1], [1])
                kv.save_all("save")
            with skv.connect(address) as late:
                assert late.variables() == ["emb"]
        assert emb.pull([1]) == -2
        await_log(server, "64 are open")


@pytest.mark.unsanitized
def test_a_server_accepts_again_after_it_has_run_out_of_descriptors():
    with serving(open_files=(128, 128)) as (server, address):
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, 128))
        with dial(address):
            await_log(server, "Too many open files")
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (128, 128))
        assert skv.connect(address).variables() == []


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.2", "[::1]"])
def test_without_a_token_another_user_is_refused_and_told_why(host):
    code = """
        try:
            skv.connect(sys.argv[1], timeout=3600)
        except PermissionError as error:
            print(error)
        with grpc.insecure_channel(sys.argv[1]) as channel:
            for method in sys.argv[2:]:
                print(channel.stream_stream(method)(iter([b""]), timeout=30).code().name)
    """
    methods = [
        HELLO,
        "/sparsekv.v1.ParameterServer/Await",
        "/grpc.health.v1.Health/Check",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ]
    if host == "[::1]":
        need_ipv6()
    with serving(host=host) as (server, address):
        error, *codes = run(as_stranger(code, address, *methods)).stdout.splitlines()
        assert "only the user that runs it" in error and "--token-file" in error
        assert codes == ["PERMISSION_DENIED"] * len(methods)
        assert skv.connect(address).variables() == []
        server.terminate()
        assert server.stderr.read().count(f"refused a connection from user {STRANGER}") == 1


@needs_root
def test_a_unix_socket_that_anyone_may_open_still_refuses_another_user():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        address = f"unix://{folder}/sparsekv.sock"
        os.chmod(folder, 0o755)
        with started([COMMAND, "serve", "--listen", address], umask=0) as server:
            assert server.stdout.readline() == f"listening on {address}\n"
            refused = run(as_stranger("skv.connect(sys.argv[1])", address), status=1)
            assert "only the user that runs it" in refused.stderr


@needs_root
@pytest.mark.parametrize("flag", ["--insecure", "--token-file={}"])
def test_a_token_or_insecure_lets_another_user_in(flag, tmp_path):
    (tmp_path / "token").write_text("secret")
    with serving(flag.format(tmp_path / "token")) as (_, address):
        run(as_stranger("skv.connect(sys.argv[1], token='secret').variables()", address))


@needs_root
def test_other_users_cannot_use_up_the_connections():
    code = """
        host, port = sys.argv[1].split(":")
        crowd = [socket.create_connection((host, int(port))) for _ in range(300)]
        print("connected", flush=True)
        sys.stdin.read()
    """
    with (
        serving(open_files=(128, 128)) as (_, address),
        started(as_stranger(code, address), stdin=subprocess.PIPE) as stranger,
    ):
        assert stranger.stdout.readline() == "connected\n"
        assert skv.connect(address).variables() == []


def test_a_server_that_cannot_tell_users_apart_does_not_start():
    # In a user namespace with no map, everybody has the same id.
    if subprocess.run(["unshare", "--user", "true"]).returncode != 0:
        pytest.skip("needs `unshare --user`; allow user namespaces, or run as root")
    error = run(["unshare", "--user", COMMAND, "serve", "--listen=127.0.0.2:0"], status=1).stderr
    assert "user namespace" in error and "--token-file" in error


@pytest.mark.parametrize(
    "flags", ["--listen=localhost:0", "--listen=0.0.0.0:0 --insecure", "--listen=[::]:0 --insecure"]
)
def test_localhost_and_wildcards_take_both_ipv4_and_ipv6(flags):
    need_ipv6()
    code = """
        import subprocess, sys, sparsekv as skv
        server = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
        try:
            port = server.stdout.readline().strip().rsplit(":", 1)[1]
            for address in (f"127.0.0.1:{port}", f"[::1]:{port}"):
                assert skv.connect(address).variables() == []
                second = [sys.argv[1], "serve", "--listen", address]
                assert b"port is in use" in subprocess.run(second, capture_output=True).stderr
        finally:
            server.kill()
    """
    run(isolated(python_command(code, COMMAND, "serve", *flags.split())))


def test_a_recovering_server_checks_the_token_and_is_not_healthy(tmp_path):
    (tmp_path / "token").write_text("secret")
    server = Server("--dir", tmp_path / "data", "--token-file", tmp_path / "token")
    skv.connect(server.address, token="secret").create_sparse("emb", 1).push([1], [1])
    server.kill()
    stuck = [*server.command, "--listen", server.address, "--test-recovery-pause-ms=3600000"]
    with started(stuck), grpc.insecure_channel(server.address) as channel:
        call = {"wait_for_ready": True, "timeout": 60}
        token = [("authorization", "Bearer secret")]
        hello = channel.unary_unary(HELLO)
        assert hello.future(b"", **call).code() == grpc.StatusCode.UNAUTHENTICATED
        refusal = hello.future(b"", metadata=token, **call)
        assert refusal.code() == grpc.StatusCode.UNAVAILABLE
        assert len(dict(refusal.trailing_metadata())["sparsekv-recovery"].split()) == 3
        for service in ("", "sparsekv.v1.ParameterServer"):
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, metadata=token, **call)
            assert reply.status == reply.NOT_SERVING
