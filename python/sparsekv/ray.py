"""Servers as Ray actors.

servers = sparsekv.ray.start(4, dir="/mnt/ssd/job", memory="32GiB")
kv = servers.connect()  # Here, or in any task or Ray Train worker that is given `servers`.
"""

import contextlib
import ctypes
import hashlib
import json
import math
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

try:
    import ray
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("sparsekv.ray needs Ray: pip install ray") from error
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sparsekv.__main__ import COMMAND
from sparsekv._arrays import PathLike, as_integer, as_path, as_save_path
from sparsekv._errors import AccessError, ArgumentError, DeadlineError, Error
from sparsekv._open import Client, Durability, connect
from sparsekv._token import Token

__all__ = ["Servers", "start"]

_PR_SET_PDEATHSIG = 1
# How long a restarted actor retries, since the old server may still hold the port and directory.
_RESTART_SECONDS = 30
# Above the ports of Ray's workers, and below those that Linux gives to outgoing connections. So
# nothing takes a server's port while it restarts.
_PORTS = range(20000, 32768)
# How long `start` waits for the backups. Larger tables are copied while training goes on.
_COPY_SECONDS = 30
# How long `connect` waits for every actor's address, before it uses those that have come.
_ADDRESS_SECONDS = 2
_RECOVERY_PROGRESS = re.compile(r"recovering .*: \d+%")


class _ServerActor:
    """Runs `sparsekv serve`. The actor and the server die together, and Ray restarts both."""

    def __init__(self, flags: list[str], token: str) -> None:
        self._stopping = False
        self._changed = threading.Condition()  # Guards _advances, _listening and _problem.
        self._advances = 0  # How often the server has reported progress in its recovery.
        self._listening = False
        self._problem: str | None = None  # Why the server did not start.
        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        deadline = time.monotonic() + (_RESTART_SECONDS if restarted else 0)
        self._address = ""
        # PR_SET_PDEATHSIG kills the server when the thread that started it ends. So one thread
        # starts the server and then watches it for as long as it runs.
        threading.Thread(target=self._run, args=[flags, token, deadline], daemon=True).start()

    def _run(self, flags: list[str], token: str, deadline: float) -> None:
        while (problem := self._start(flags, token)) and time.monotonic() < deadline:
            time.sleep(0.1)
        with self._changed:
            self._listening, self._problem = problem is None, problem
            self._changed.notify_all()
        if problem is None:
            for line in self._process.stdout or ():
                print(line, end="", file=sys.stderr, flush=True)
            if not self._stopping:
                os._exit(1)
            self._process.communicate()

    def _start(self, flags: list[str], token: str) -> str | None:
        """Returns None once the server listens, or else why it does not."""
        prctl = ctypes.CDLL(None).prctl
        if any(flag.startswith("--etcd=") for flag in flags):
            # Ray may have moved the actor, so only it knows where it is.
            node = ray.get_runtime_context().get_node_id()
            host = _bracketed(ray.util.get_node_ip_address())
            flags = [*flags, f"--listen={host}:0", f"--zone={node}"]
        try:
            self._process = subprocess.Popen(
                [COMMAND, "serve", *flags],
                env=os.environ | {"SPARSEKV_TOKEN": token},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            return str(error)
        line = ""
        for line in self._process.stdout or ():
            if line.startswith("listening on "):
                self._address = line.split()[-1]
                return None
            print(line, end="", file=sys.stderr, flush=True)
            if _RECOVERY_PROGRESS.search(line):
                with self._changed:
                    self._advances += 1
                    self._changed.notify_all()
        self._process.communicate()
        return line.strip() or "the server ended as it started"

    def wait(self, advances: float = math.inf) -> int | None:
        """Waits until the server listens, and returns None.

        If the count of its progress reports exceeds `advances` first, it returns that count
        instead.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: self._listening or self._problem or self._advances > advances
            )
            if self._problem:
                raise Error(self._problem)
            return None if self._listening else self._advances

    def address(self) -> str:
        self.wait()
        return self._address

    def pid(self) -> int:
        self.wait()
        return self._process.pid

    def stop(self) -> int:
        self.wait()
        self._stopping = True
        self._process.terminate()
        return self._process.wait()


def _wait_until_listening(actor: Any, timeout: float) -> None:
    """The timeout starts again whenever the server's recovery advances."""
    advances: int | None = 0
    while advances is not None:
        advances = ray.get(actor.wait.remote(advances), timeout=timeout)


def _status(addresses: Sequence[str], token: str) -> dict[str, Any]:
    """What `sparsekv status` says, or nothing if no server answers."""
    command = [str(COMMAND), "status", "--json", f"grpc://{','.join(addresses)}"]
    status = subprocess.run(
        command, env=os.environ | {"SPARSEKV_TOKEN": token}, capture_output=True, check=False
    )
    return dict(json.loads(status.stdout)) if status.returncode == 0 else {}


def _wait_for_copies(addresses: Sequence[str], token: str) -> None:
    deadline = time.monotonic() + _COPY_SECONDS
    while time.monotonic() < deadline and not _status(addresses, token).get("healthy"):
        time.sleep(0.1)


def _live_hosts() -> dict[str, str]:
    return {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _absolute(path: PathLike) -> str:
    return os.fsdecode(os.path.abspath(as_path(path)))


def _free_ports(host: str, count: int) -> list[int]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    free: list[int] = []
    for port in secrets.SystemRandom().sample(_PORTS, len(_PORTS)):
        with contextlib.suppress(OSError), socket.create_server((host, port), family=family):
            free.append(port)
        if len(free) == count:
            return free
    raise Error(f"{host} does not have {count} free ports from {_PORTS[0]} to {_PORTS[-1]}")


@dataclass(frozen=True)
class _Recipe:
    """How each of a job's servers is started."""

    flags: tuple[str, ...]
    data: str | None
    memory: int | str | None
    nodes: tuple[str, ...] | None
    num_cpus: float
    may_move: bool

    def chosen_nodes(self) -> list[str]:
        hosts = _live_hosts()
        if self.nodes is None:
            return sorted(hosts, key=hosts.__getitem__)
        if not self.nodes or not set(self.nodes) <= set(hosts):
            raise ArgumentError(f"nodes must be some of {list(hosts)}")
        return list(self.nodes)

    def place(self, servers: int, running: Sequence[str] = ()) -> list[str]:
        """Each server's node. Those beyond the running ones go where there are fewest."""
        chosen = self.chosen_nodes()
        if not running:
            return [chosen[number % len(chosen)] for number in range(servers)]
        placement = list(running)
        while len(placement) < servers:
            placement.append(min(chosen, key=placement.count))
        return placement

    def on(self, node: str, cpus: float = 0) -> dict[str, Any]:
        strategy = NodeAffinitySchedulingStrategy(node, soft=self.may_move)
        # Ray ignores a soft affinity if the actor asks for no resource, so ask for one byte.
        return {"scheduling_strategy": strategy, "num_cpus": cpus, "memory": 1}

    def start(self, number: int, placement: list[str], token: str, *more_flags: str) -> Any:
        """Returns the actor of the server with this number."""
        # Several nodes may run on one machine.
        hosts, node = _live_hosts(), placement[number]
        neighbours = sum(hosts.get(other) == hosts.get(node) for other in placement)
        budget = f"--servers-on-machine={neighbours}"
        flags = [*self.flags, budget if self.memory is None else f"--memory={self.memory}"]
        flags += [] if self.data is None else [f"--dir={self.data}/server-{number}"]
        actor = ray.remote(max_restarts=-1, max_task_retries=3)(_ServerActor)
        return actor.options(**self.on(node, self.num_cpus)).remote([*flags, *more_flags], token)


def _stop(actors: Sequence[Any], timeout: float) -> None:
    stops = [actor.stop.remote() for actor in actors]
    _, late = ray.wait(stops, num_returns=len(stops), timeout=timeout)
    for actor in actors:
        ray.kill(actor)
    if late:
        raise DeadlineError(f"the servers did not close within {timeout} s")
    # An actor that is dead was shut down before, or has lost its node.
    for index, stop in enumerate(stops):
        with contextlib.suppress(ray.exceptions.RayActorError):
            if status := ray.get(stop):
                raise Error(f"server {index} exited with status {status}")


@contextlib.contextmanager
def _starting(actors: list[Any]) -> Iterator[None]:
    """Ends these actors if any of them does not start."""
    try:
        yield
    except ray.exceptions.RayError as error:
        for each in actors:
            ray.kill(each)
        kind = DeadlineError if isinstance(error, ray.exceptions.GetTimeoutError) else Error
        raise kind(f"the servers did not start: {error}") from None


@dataclass(eq=False)
class Servers:
    """Running servers. It can be passed to tasks and actors, and the job's token goes along."""

    addresses: tuple[str, ...]
    nodes: tuple[str, ...] = field(repr=False)  # Where each server was placed.
    _actors: tuple[Any, ...] = field(repr=False)
    _token: Token = field(repr=False)
    _recipe: _Recipe = field(repr=False)

    @property
    def token(self) -> str:
        """The token that was made for these servers."""
        if self._token.secret is None:
            raise AccessError("a pickle does not hold the servers' token outside their Ray cluster")
        return self._token.secret

    def connect(self, *, timeout: float = 60) -> Client:
        """Returns a client. It waits past `timeout` for a server whose recovery is advancing."""
        moved = self._answering_addresses(timeout) if self._recipe.may_move else ()
        addresses = tuple(dict.fromkeys([*moved, *self.addresses]))
        client = connect(addresses, token=self.token, timeout=timeout)
        vars(client)["_servers"] = self  # Ray ends actors to which no handle is left.
        return client

    def resize(
        self, num_servers: int | None = None, *, copies: int | None = None, timeout: float = 600
    ) -> None:
        """Changes the number of shares or of copies, while training goes on. It needs `etcd`.

        It starts the servers that are missing, and stops those that are left over. `timeout` is
        the wait for one of them to start or stop.
        """
        status = (
            _status(self._present_addresses(timeout), self.token) if self._recipe.may_move else {}
        )
        if not status:
            raise ArgumentError("resize needs running servers that were started with etcd")
        count = status["count"] if num_servers is None else num_servers
        count = as_integer(count, "num_servers", 1, 1024)
        copies = as_integer(status["copies"] if copies is None else copies, "copies", 1, 5)
        needed = count * copies
        placement = self._recipe.place(needed, self.nodes)
        added: list[Any] = []
        with _starting(added):
            for number in range(len(self._actors), needed):
                added.append(self._recipe.start(number, placement, self.token))
            ray.get([each.address.remote() for each in added], timeout=timeout)
        self._actors, self.nodes = (*self._actors, *added), tuple(placement)
        self.addresses = self._present_addresses(timeout)
        with self.connect() as client:
            client.resize(count, copies=copies)
            # The next start uses the directories with the lowest numbers, so those must have the
            # rows. The spares go first, or they would be given the others' rows.
            servers = _status(self.addresses, self.token)["servers"]
            spares = {each["address"] for each in servers if each["role"] == "spare"}
            for address in sorted(self.addresses[needed:], key=lambda each: each not in spares):
                client.drain(address)
        surplus = self._actors[needed:]
        self._actors, self.addresses = self._actors[:needed], self.addresses[:needed]
        self.nodes = self.nodes[:needed]
        _stop(surplus, timeout)

    def _present_addresses(self, timeout: float) -> tuple[str, ...]:
        return tuple(ray.get([each.address.remote() for each in self._actors], timeout=timeout))

    def _answering_addresses(self, timeout: float) -> list[str]:
        """The addresses of all running servers, since the first to answer may be about to die.

        It waits for a server that is restarting only if none is running.
        """
        asked = [actor.address.remote() for actor in self._actors]
        answered, asked = ray.wait(
            asked, num_returns=len(asked), timeout=min(timeout, _ADDRESS_SECONDS)
        )
        addresses = []
        while True:
            for answer in answered:
                with contextlib.suppress(ray.exceptions.RayError):
                    addresses.append(ray.get(answer))
            if addresses or not asked:
                return addresses
            answered, asked = ray.wait(asked, timeout=timeout)
            if not answered:
                return []

    def shutdown(self, *, timeout: float = 600) -> None:
        """Closes the servers' stores, and ends the actors."""
        _stop(self._actors, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def start(
    num_servers: int | None = None,
    *,
    dir: PathLike | None = None,
    memory: int | str | None = None,
    durability: Durability = "log",
    save_root: PathLike = ".",
    nodes: Sequence[str] | None = None,
    num_cpus: float = 0,
    timeout: float = 600,
    copies: int = 1,
    etcd: str | None = None,
    cluster: str | None = None,
) -> Servers:
    """Starts servers on the cluster's nodes in turn, and returns once they listen.

    Ray restarts a dead server on the same node, port and directory. The servers end with the
    driver, or when no copy of the result is left. With `etcd`, a server whose node is gone starts
    on another node, and gets its rows from its share's other copies.

    Args:
        num_servers: By default, one for each node.
        dir: Server N keeps its data in `dir`/server-N on its node. Without it, a server that
            restarts has lost its rows, and clients raise.
        memory: Each server's budget. By default, the servers on one machine split the budget that a
            lone server would get.
        durability: As for LargeScaleKV.
        save_root: Saves go below it. It is an s3:// URL, or a folder that every node shares.
        nodes: The ids of the nodes to use. By default all, in the order of their addresses.
        num_cpus: How many of Ray's CPUs each server reserves.
        timeout: Seconds to wait for a server to start, or to advance in its recovery.
        copies: How many servers have each share, so that `num_servers` times this many run. More
            than one needs `etcd` and `dir`.
        etcd: Its members' addresses, as "host:port,host:port".
        cluster: The cluster's name in etcd. By default it comes from `dir`, so that the next start
            on that directory continues the cluster.
    """
    data = None if dir is None else _absolute(dir)
    copies = as_integer(copies, "copies", 1, 5)
    if (etcd is None and (copies > 1 or cluster is not None)) or (etcd and data is None):
        raise ArgumentError("copies and cluster need etcd, and etcd needs dir")
    flags = [
        f"--durability={durability}",
        f"--save-root={os.fsdecode(as_save_path(save_root, absolute=True))}",
    ]
    if etcd:
        name = cluster or f"ray-{hashlib.sha256(os.fsencode(str(data))).hexdigest()[:16]}"
        flags += [f"--etcd={etcd}", f"--cluster={name}"]
    if not ray.is_initialized():
        ray.init()
    chosen = None if nodes is None else tuple(nodes)
    recipe = _Recipe(tuple(flags), data, memory, chosen, num_cpus, may_move=bool(etcd))
    count = len(recipe.chosen_nodes()) if num_servers is None else num_servers
    count = as_integer(count, "num_servers", 1, 1024)
    placement = recipe.place(count * copies)
    token = secrets.token_hex(32)
    addresses: list[str] = []
    actors: list[Any] = []

    def add_actor(*more_flags: str) -> None:
        actors.append(recipe.start(len(actors), placement, token, f"--count={count}", *more_flags))

    def start_at_fixed_addresses() -> None:
        probe, hosts = ray.remote(_free_ports), _live_hosts()
        asked = {
            node: probe.options(**recipe.on(node)).remote(hosts[node], placement.count(node))
            for node in set(placement)
        }
        ports = {node: ray.get(answer, timeout=timeout) for node, answer in asked.items()}
        for index, node in enumerate(placement):
            addresses.append(f"{_bracketed(hosts[node])}:{ports[node].pop()}")
            add_actor(f"--index={index}", f"--listen={addresses[-1]}")
        for each in actors:
            _wait_until_listening(each, timeout)

    def start_under_etcd() -> None:
        # Each round gives every share one more server. So the first can bring the rows of a start
        # without etcd, and the later ones find all primaries there to keep away from.
        for first in range(0, len(placement), count):
            for _ in range(count):
                add_actor(f"--copies={copies}")
            asked = [each.address.remote() for each in actors[first:]]
            addresses.extend(ray.get(asked, timeout=timeout))
        _wait_for_copies(addresses, token)

    with _starting(actors):
        (start_under_etcd if etcd else start_at_fixed_addresses)()
    return Servers(tuple(addresses), tuple(placement), tuple(actors), Token.of(token), recipe)
