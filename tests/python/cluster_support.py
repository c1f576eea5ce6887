"""What the tests of clusters share: a proxy that delays calls, and a plain gRPC client."""

import contextlib
import functools
import json
import os
import shutil
import socket
import sys
import tempfile
import threading

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from support import PLAIN_SGD, ROOT, cli, run, wait_until

AT_LENGTH = "SPARSEKV_TORTURE" in os.environ
RELEASE = ROOT / "tests/fixtures/releases/0.1.0"
KEYS = np.arange(64)
ONES = np.ones((len(KEYS), 1))
# Part of the command that makes a cut. For a change, it is the last command before the decision.
CUT = b'"cut":"now"'


def create_filled(kv, name="emb", value=1):
    """Creates a variable that has `value` in the row of each of KEYS."""
    variable = kv.create_sparse(name, 1, **PLAIN_SGD)
    variable.push(KEYS, -value * ONES)
    return variable


def values(variable):
    """The different weights that KEYS have."""
    return set(variable.pull(KEYS).ravel().tolist())


def status_of(addresses, *flags):
    return json.loads(cli("status", f"grpc://{addresses}", "--json", *flags).stdout)


def directory_of(server):
    return server.command[server.command.index("--dir") + 1]


def restart_on(server, copy=None):
    """Restarts a server on a copy of some directory, or on an empty one."""
    server.kill()
    shutil.rmtree(directory_of(server))
    if copy:
        shutil.copytree(copy, directory_of(server))
    server.start()


def back_up(server, copy):
    """Copies a server's directory, while the server is down."""
    server.kill()
    shutil.copytree(directory_of(server), copy)
    server.start()
    return copy


class Link:
    """One connection through a proxy."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.forwarding = True
        self.held = None
        self.released = threading.Event()
        self.received = b""

    def replies(self):
        """Counts the server's HTTP/2 DATA frames, and its HEADERS frames with END_STREAM."""
        frames, count = self.received, 0
        while len(frames) >= 9:
            count += frames[3] == 0 or (frames[3] == 1 and frames[4] & 1)
            frames = frames[9 + int.from_bytes(frames[:3], "big") :]
        return count

    def hang_up_on_client(self):
        """Makes the client connect again. The server's side stays open."""
        self.client.shutdown(socket.SHUT_RDWR)

    def deliver_late(self):
        """Sends what was held and nothing after it, and waits for the server's reply."""
        before = self.replies()
        self.server.sendall(self.held)
        wait_until(lambda: self.replies() > before)


class Proxy:
    """Forwards connections on loopback to a server."""

    def __init__(self, server):
        host, port = server.address.split(":")
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._links, self._threads, self._marker = [], [], None
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def hold_at(self, marker):
        """The next client to send these bytes is held up just before them."""
        self._marker = marker

    def held(self):
        """Waits until a client is held up, and returns its link."""
        wait_until(lambda: any(link.held for link in self._links))
        return next(link for link in self._links if link.held)

    def go_silent(self):
        """The present connections stay open, and carry nothing more. New ones work."""
        for link in self._links:
            link.forwarding = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    link = Link(client, socket.create_connection(self._target))
                except ConnectionError:
                    client.close()
                    continue
                for side in (link.client, link.server):
                    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._links.append(link)
                for direction in (self._forward_requests, self._forward_replies):
                    self._threads.append(threading.Thread(target=direction, args=[link]))
                    self._threads[-1].start()

    def _forward_requests(self, link):
        with contextlib.suppress(OSError):
            while (data := link.client.recv(1 << 20)) and link.forwarding:
                if self._marker and self._marker in data:
                    self._marker, link.held = None, data
                    link.released.wait()
                link.server.sendall(data)
        self._pass_on_end(link, link.server)

    def _forward_replies(self, link):
        with contextlib.suppress(OSError):
            while (data := link.server.recv(1 << 20)) and link.forwarding:
                link.received += data
                with contextlib.suppress(OSError):
                    link.client.sendall(data)
        self._pass_on_end(link, link.client)

    @staticmethod
    def _pass_on_end(link, side):
        if link.forwarding:
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        sockets = [side for link in self._links for side in (link.client, link.server)]
        for side in sockets:
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)
        for link in self._links:
            link.released.set()
        for thread in self._threads:
            thread.join()
        for side in [self._listener, *sockets]:
            side.close()


class Proxies(list):
    """A proxy for each server."""

    def __init__(self, servers):
        super().__init__(map(Proxy, servers))
        self.addresses = ",".join(proxy.address for proxy in self)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for proxy in self:
            proxy.close()


@functools.cache
def released_service():
    with tempfile.NamedTemporaryFile() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc"]
        run([*protoc, f"-o{output.name}", "-I", RELEASE, "sparsekv.proto"])
        [file] = descriptor_pb2.FileDescriptorSet.FromString(output.read()).file
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool.FindServiceByName("sparsekv.v1.ParameterServer")


def plain_call(server, method, **fields):
    """Calls one server as a stock gRPC client does, with the .proto of release 0.1.0."""
    service = released_service()
    described = service.methods_by_name[method]
    request = message_factory.GetMessageClass(described.input_type)(**fields)
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(server.address, options) as channel:
        call = channel.unary_unary(f"/{service.full_name}/{method}")
        reply = call(request.SerializeToString(), timeout=60)
    return message_factory.GetMessageClass(described.output_type).FromString(reply)


def own_catalog(server):
    """Asks one server by itself for each variable's spec and count of steps."""
    variables = plain_call(server, "Stats").variables
    return {each.name: (json.loads(each.spec), each.steps) for each in variables}


def common_catalog(servers):
    """Checks that all servers have the same catalog, and returns it."""
    first, *others = map(own_catalog, servers)
    assert others == [first] * len(others)
    return first
