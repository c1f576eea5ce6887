"""Tokens, TLS, limits, health, reflection and metrics."""

import contextlib
import json
import os
import re
import threading
import time
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

import sparsekv as skv
from support import COMMAND, PLAIN_SGD, ROOT, Server, isolated, python_command, run, started

SERVICE = "sparsekv.v1.ParameterServer"
TOKEN = "correct-horse"
PROTO = (ROOT / "rpc/wire/sparsekv/v1/sparsekv.proto").read_text()
METHODS = [
    *(f"/{SERVICE}/{name}" for name in re.findall(r"rpc (\w+)\(", PROTO)),
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:

        def start(*flags):
            server = Server(*flags)
            stack.callback(server.kill)
            return server

        yield start


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    return tmp_path / "token"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Two self-signed certificates for the servers' address, as the options that name them."""
    directory = tmp_path_factory.mktemp("pki")
    for name in ("ours", "theirs"):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        names = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.2"
        run(f"{request} {names} -keyout {name}.key -out {name}.pem".split(), cwd=directory)
    return directory


def codes(channel, token=None, methods=METHODS):
    """How the server answers an empty request to each method."""
    found = set()
    with channel:
        for method in methods:
            metadata = [("authorization", f"Bearer {token}")] if token else []
            call = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=30)
            try:
                next(call)
                found.add("OK")
            except grpc.RpcError as error:
                found.add(error.code().name)
            call.cancel()
    return found


def test_every_method_but_health_needs_the_token(serve, token_file, capfd):
    address = serve("--token-file", token_file).address
    assert len(METHODS) == 21
    health = [method for method in METHODS if "Health" in method]
    others = [method for method in METHODS if method not in health]
    for wrong in (None, "wrong", TOKEN[:-1], TOKEN + "x"):
        assert codes(grpc.insecure_channel(address), wrong, others) == {"UNAUTHENTICATED"}
        assert codes(grpc.insecure_channel(address), wrong, health) == {"OK"}
        with pytest.raises(PermissionError, match="token"):
            skv.connect(address, token=wrong)
    assert "UNAUTHENTICATED" not in codes(grpc.insecure_channel(address), TOKEN)
    with skv.connect(address, token=TOKEN) as kv:
        assert kv.create_sparse("emb", 1).pull([1]).shape == (1, 1)
        assert TOKEN not in repr(kv)
    assert (
        "emb" in run([COMMAND, "inspect", f"grpc://{address}", "--token-file", token_file]).stdout
    )
    with pytest.raises(ValueError) as caught:
        skv.connect(address, token=f"{TOKEN}\n")
    assert TOKEN not in str(caught.value) + "".join(capfd.readouterr())


def test_every_method_needs_a_trusted_certificate(serve, pki):
    own = ["--tls-cert", pki / "ours.pem", "--tls-key", pki / "ours.key"]
    one_way, mutual = serve(*own).address, serve(*own, "--tls-ca", pki / "ours.pem").address

    def channel(address, trusts, shows=None):
        files = [f"{trusts}.pem", *([f"{shows}.key", f"{shows}.pem"] if shows else [])]
        credentials = grpc.ssl_channel_credentials(*((pki / file).read_bytes() for file in files))
        return grpc.secure_channel(address, credentials)

    # Without etcd, the methods for other servers are unavailable to everyone.
    for_clients = [
        method for method in METHODS if not method.endswith(("/Ping", "/Copy", "/Manage", "/Move"))
    ]
    assert "UNAVAILABLE" not in codes(channel(mutual, "ours", "ours"), methods=for_clients)
    for refused in (
        grpc.insecure_channel(one_way),
        channel(one_way, "theirs"),
        channel(mutual, "ours"),
        channel(mutual, "ours", "theirs"),
    ):
        assert codes(refused) == {"UNAVAILABLE"}

    ours = {"tls_ca": pki / "ours.pem", "tls_cert": pki / "ours.pem", "tls_key": pki / "ours.key"}
    assert skv.connect(one_way, tls_ca=pki / "ours.pem").variables() == []
    assert skv.connect(mutual, **ours).variables() == []
    with pytest.raises(PermissionError, match="certificate"):
        skv.connect(one_way, tls_ca=pki / "theirs.pem")
    with pytest.raises((PermissionError, ConnectionError), match="TLS"):
        skv.connect(mutual, tls_ca=pki / "ours.pem", timeout=3)
    with pytest.raises(ValueError, match=r"theirs\.key is not"):
        skv.connect(mutual, **ours | {"tls_key": pki / "theirs.key"})


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--listen=0.0.0.0:0"], "--insecure"),
        (["--listen=[::]:0"], "--insecure"),
        (["--listen=127.0.0.1:0", "--metrics=0.0.0.0:0"], "--insecure"),
        (["--token-file=/dev/null"], "has no token"),
        (["--token-file=missing"], "missing"),
        (["--tls-cert=/dev/null"], "together"),
        (["--tls-cert=/dev/null", "--tls-key=/dev/null"], "no PEM certificate"),
    ],
)
def test_a_server_refuses_unsafe_or_broken_settings(flags, phrase):
    assert phrase in run([COMMAND, "serve", *flags], status=1).stderr


@pytest.mark.parametrize(
    ("flag", "statuses"), [("--token-file={}", "401 401 200"), ("--insecure", "200 200 200")]
)
def test_beyond_loopback_the_token_also_guards_the_metrics(flag, statuses, token_file):
    code = """
        import base64, http.client, subprocess, sys, sparsekv as skv
        token, *command = sys.argv[1:]
        server = subprocess.Popen(command, stdout=subprocess.PIPE)
        try:
            assert skv.connect("127.0.0.1:7070", token=token).variables() == []
            for password in ("", "wrong", token):
                secret = base64.b64encode(f"anyone:{password}".encode()).decode()
                scrape = http.client.HTTPConnection("127.0.0.1:9090")
                scrape.request("GET", "/metrics", headers={"Authorization": f"Basic {secret}"})
                print(scrape.getresponse().status)
        finally:
            server.kill()
    """
    serve = [
        COMMAND,
        "serve",
        "--listen=0.0.0.0:7070",
        "--metrics=0.0.0.0:9090",
        flag.format(token_file),
    ]
    assert run(isolated(python_command(code, TOKEN, *serve))).stdout.split() == statuses.split()


def test_health_can_be_watched(serve):
    with grpc.insecure_channel(serve().address) as channel:
        health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
        for service, status in ("", "SERVING"), ("other", "SERVICE_UNKNOWN"):
            reply = next(health.Watch(request(service=service), timeout=60))
            assert reply.ServingStatus.Name(reply.status) == status
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            health.Check(request(service="other"))


def test_health_and_reflection(serve):
    with grpc.insecure_channel(serve().address) as channel:
        for service in ("", SERVICE):
            reply = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert reply.status == reply.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        assert "Write" in [
            m.name for m in database.FindFileContainingSymbol(SERVICE).service[0].method
        ]


def test_metrics(serve, tmp_path):
    server = serve(
        "--metrics=127.0.0.1:0",
        "--dir",
        tmp_path / "data",
        "--memory=16MiB",
        "--save-root",
        tmp_path,
    )
    url = f"http://{server.process.stdout.readline().split()[-1]}/metrics"

    def scrape():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            families = text_string_to_metric_families(page.read().decode())
        return {
            (s.name.removeprefix("sparsekv_"), *sorted(s.labels.values())): s.value
            for family in families
            for s in family.samples
        }

    name = 'a"b\\} 1'
    with skv.connect(server.address) as kv:
        emb = kv.create_sparse(name, 1024, **PLAIN_SGD)
        for keys in np.arange(6000).reshape(30, -1):
            emb.push(keys, np.ones((200, 1024)))
        emb.pull(range(200))
        assert "other" not in kv
        assert ("last_save_age_seconds",) not in scrape()
        kv.save_all("save")
    figures = scrape()
    assert figures["rows", name, "memory"] + figures["rows", name, "disk"] == 6000
    assert figures["calls_total", "OK", "Write"] == figures["steps_total", name] == 30
    assert figures["call_seconds_bucket", "+Inf", "Write"] == 30
    assert figures["calls_total", "NOT_FOUND", "Stats"] == 2  # A create looks for its name too.
    assert (figures["keys_total", "write"], figures["keys_total", "read"]) == (6000, 200)
    assert 0 < figures["hit_ratio",] < 1
    for positive in [
        ("rows", name, "disk"),
        ("bytes", "disk"),
        ("bytes", "memory"),
        ("log_bytes",),
    ]:
        assert figures[positive] > 0
    assert figures["last_save_age_seconds",] > 0


def test_inspect_watches_live_servers(servers, client):
    emb = client.create_sparse("emb", 1)
    watch = [
        COMMAND,
        "inspect",
        "--watch",
        f"grpc://{servers.addresses}",
        "--interval=0.05",
        "--json",
    ]
    with started(watch) as process:
        reports = (json.loads(line)["variables"][0] for line in process.stdout)
        assert next(reports)["rows"] == 0
        emb.push([1], [1])
        assert next(each for each in reports if each["steps"] == 1)["steps_a_second"] > 0


def test_a_call_beyond_the_bytes_in_flight_is_refused_at_once(serve):
    with skv.connect(serve("--in-flight=32MiB").address, timeout=3600) as kv:
        emb = kv.create_sparse("emb", 1024)
        with pytest.raises(skv.FullError, match="--in-flight"):
            emb.push(range(10_000), np.ones((10_000, 1024), np.float32))
        with pytest.raises(skv.FullError, match="larger than max"):
            kv.create_dense("w", np.ones(10_000_000, np.float32))
        assert emb.pull(range(20_000)).shape == (20_000, 1024)
        assert (kv.variables(), len(emb)) == (["emb"], 0)


@pytest.mark.unsanitized
def test_64_clients_get_exact_sums_in_bounded_memory(serve, tmp_path, record_property):
    budget, in_flight, fixed = 64, 32, 128  # MiB. docs/operations.md gives the bound.
    server = serve("--dir", tmp_path, f"--memory={budget}MiB", f"--in-flight={in_flight}MiB")
    rows, dim = 100_000, 64
    end = time.monotonic() + (60 if "SPARSEKV_TORTURE" in os.environ else 5)
    counts = np.zeros((64, rows), np.int32)
    ones = np.ones((16_000, dim), np.float32)

    def train(number):
        rng = np.random.default_rng(number)
        with skv.connect(server.address, timeout=300) as kv:
            emb = kv.create_sparse("emb", dim, **PLAIN_SGD)
            while time.monotonic() < end or not counts[number].any():
                keys = rng.integers(rows, size=rng.choice([100, 4000, 16_000]))
                emb.pull(keys)
                emb.push(keys, ones[: len(keys)])
                np.add.at(counts[number], keys, 1)

    threads = [threading.Thread(target=train, args=[number]) for number in range(64)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with skv.connect(server.address) as kv:
        assert (kv["emb"].pull(range(rows)) == -counts.sum(0)[:, None]).all()
    assert counts.any(axis=1).all()
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    record_property("peak_mib", peak)
    print(f"{counts.sum()} keys pushed; the server's memory peaked at {peak:.0f} MiB")
    assert peak < budget + 4 * in_flight + fixed
