"""etcd and servers under it, for the tests of copies and for their benchmark."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import sparsekv as skv

COMMAND = Path(skv.__file__).parent / "_bin" / "sparsekv"


def free_ports(count, host="127.0.0.3"):
    """Clients connect from 127.0.0.1, so they take no port of this host meanwhile."""
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def poll(condition, seconds=120):
    """Returns the condition's first true value. It sleeps, so that the servers get the cores."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


class Process:
    """A process that can be killed, frozen and started again."""

    process = None

    def kill(self):
        if self.process and self.process.returncode is None:
            self.process.kill()
            self.process.communicate()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class EtcdMember(Process):
    def __init__(self, command):
        self.command = command
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stderr=subprocess.DEVNULL)


class Etcd(list):
    """With `tls`, which is (authority, certificate, key), clients need a certificate."""

    def __init__(self, root, members=1, tls=None, host="127.0.0.3"):
        ports = free_ports(2 * members, host)
        clients = [f"{'https' if tls else 'http'}://{host}:{port}" for port in ports[:members]]
        peers = [f"http://{host}:{port}" for port in ports[members:]]
        self.addresses = ",".join(clients)
        flags = ["--initial-cluster=" + ",".join(f"m{i}={url}" for i, url in enumerate(peers))]
        flags += ["--heartbeat-interval=50", "--election-timeout=500"]
        if tls:
            flags += [f"--trusted-ca-file={tls[0]}", "--client-cert-auth"]
            flags += [f"--cert-file={tls[1]}", f"--key-file={tls[2]}"]
        super().__init__(
            EtcdMember(
                [
                    *("etcd", f"--name=m{i}", f"--data-dir={root}/etcd-{i}", *flags),
                    *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
                    *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
                ]
            )
            for i, (client, peer) in enumerate(zip(clients, peers, strict=True))
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for member in self:
            member.kill()


class Copy(Process):
    """A server under etcd. It keeps its port, its directory and its log across restarts."""

    def __init__(self, directory, flags, host, prefix=()):
        self.directory, self.address = directory, f"{host}:0"
        self.command = [*prefix, COMMAND, "serve", "--dir", directory, *flags]
        self.log_path = directory.with_suffix(".log")
        self.start()

    def start(self):
        command = [*map(str, self.command), "--listen", self.address]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), self.log()
        self.address = line.split()[-1]

    def stop(self):
        self.process.terminate()
        self.process.communicate()
        assert self.process.returncode == 0, self.log()

    def wipe(self):
        self.kill()
        shutil.rmtree(self.directory)

    def reboot(self, keep):
        """Kills it as a power cut would, which leaves `keep` of the newest log file's bytes."""
        self.kill()
        reseal(self.directory / "copy.json", intact_in="an earlier boot")
        reseal(self.directory / "log/synced.json", position=0)
        newest = max(self.directory.glob("log/*.log"))
        os.truncate(newest, int(newest.stat().st_size * keep))

    def log(self):
        return self.log_path.read_text()


def reseal(path, **changes):
    fields = json.loads(path.read_text()) | changes
    del fields["checksum"]
    rest = json.dumps(fields)[1:].encode()
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    xxh3.restype = ctypes.c_uint64
    checksum = xxh3(rest, ctypes.c_size_t(len(rest)))
    path.write_bytes(b'{"checksum": "%016x",\n' % checksum + rest)


class Cluster(list):
    """Servers under etcd, with their data and their save root in one directory."""

    def __init__(self, root, etcd, count=1, copies=2, flags=(), client_flags=()):
        self.root, self.client_flags = root, client_flags
        self.flags = ["--etcd", etcd.addresses, "--cluster", "test", "--save-root", root]
        self.flags += ["--count", count, "--copies", copies, *flags]
        self.flags += [] if "--memory" in flags else ["--memory", "64MiB"]

    def add(self, *flags, host="127.0.0.2", prefix=()):
        self.append(Copy(self.root / f"server-{len(self)}", [*self.flags, *flags], host, prefix))
        return self[-1]

    def fill(self, servers):
        for _ in range(servers):
            self.add()
        self.until_healthy()
        return self

    @property
    def addresses(self):
        return ",".join(server.address for server in self)

    def connect(self, **options):
        return skv.connect(self.addresses, **options)

    def status(self):
        command = [COMMAND, "status", f"grpc://{self.addresses}", "--json", *self.client_flags]
        return json.loads(subprocess.check_output(command))

    def until_healthy(self):
        return poll(lambda: (status := self.status())["healthy"] and status)

    def having(self, role, share=0):
        """Waits until some server has this role."""

        def find():
            found = {
                each["address"]
                for each in self.status()["servers"]
                if each["role"] == role and each["index"] in (share, None)
            }
            return next((server for server in self if server.address in found), None)

        return poll(find)

    def __enter__(self):
        return self

    def __exit__(self, kind, *exception):
        for server in self:
            server.kill()
            if kind:
                print(f"--- {server.address}", *server.log().splitlines()[-40:], sep="\n")
