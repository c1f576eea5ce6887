"""Rounds of federated training, in which clients may come, go and fall silent."""

import json
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

from sparsekv import _native
from sparsekv._arrays import as_integer, as_number, choose
from sparsekv._collectives import LONGEST_TIMEOUT, join_group
from sparsekv._errors import ArgumentError, ArgumentTypeError, DataLossError, DeadlineError, Error
from sparsekv._store import Store

# A group fails when a member is silent for most of the timeout. Federated clients may be silent for
# long, so this group has the longest timeout.
_GROUP_TIMEOUT = LONGEST_TIMEOUT
# A server that restarts loses its messages, so a waiting client repeats its report this often.
_REPEAT_SECONDS = 2
_MAX_MESSAGE_BYTES = 4096


class FLStrategy(NamedTuple):
    """What a client is told: to "join" this round, "wait" and report again, or "finish"."""

    next_state: Literal["join", "wait", "finish"]
    iteration_num: int = 0
    data: Any = None  # Any JSON value.


def _encode(value: Any, what: str) -> bytes:
    try:
        data = json.dumps(value).encode()
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{what} must be JSON: {error}") from None
    if len(data) > _MAX_MESSAGE_BYTES:
        raise ArgumentError(f"{what} may take {_MAX_MESSAGE_BYTES} bytes; put models in variables")
    return data


def _receive(group: _native.Group, timeout: float) -> tuple[int, int, bytes]:
    """Skips the news of lost messages, since clients repeat their reports."""
    while True:
        try:
            return group.receive(timeout)
        except DataLossError as error:
            if "lost messages" not in str(error):
                raise


class FLCommunicator:
    """The coordinator of a federated job, or one of its clients. Use it from one thread.

    A `with` block starts and stops it. Models travel in the store's variables.

    Args:
        store: A client of the servers that every member uses.
        clients: How many clients there are. Their ids count from 0.
        client_id: This client's id, or None for the coordinator.
        job: Members of different jobs never meet. It defaults to SPARSEKV_JOB.
    """

    def __init__(
        self, store: Store, clients: int, client_id: int | None = None, *, job: str | None = None
    ) -> None:
        self.clients = as_integer(clients, "clients", 1, 4094)
        self.client_id = client_id
        if client_id is not None:
            self.client_id = as_integer(client_id, "client_id", 0, self.clients - 1)
        self._store, self._job = store, job
        self._group: _native.Group | None = None
        # By client: its unanswered report, and the last answer to it. Each comes with the report's
        # random tag, by which a repeated report is recognized.
        self._reports: dict[int, tuple[int, Any]] = {}
        self._answers: dict[int, tuple[int, bytes]] = {}
        self._finished: set[int] = set()

    def start(self) -> None:
        """Joins the job. A client that has died may do so again."""
        if self._group is None:
            rank = self.clients if self.client_id is None else self.client_id
            # One spare rank keeps the group from ever filling. Joining a full group would replace
            # it, but this way a client that rejoins only takes its old rank back.
            size = self.clients + 2
            self._group = join_group(
                self._store, "federation", self._job, rank, size, _GROUP_TIMEOUT
            )

    def start_coordinator(self) -> None:
        """The same as `start`, but refuses a member that has a client_id."""
        if self.client_id is not None:
            raise ArgumentError("a client cannot be the coordinator")
        self.start()

    def stop(self) -> None:
        """Leaves. The others go on."""
        if self._group is not None:
            group, self._group = self._group, None
            group.leave()

    def report(self, info: Any = None, *, timeout: float = 3600) -> FLStrategy:
        """For a client: sends `info`, a small JSON value, and returns the coordinator's answer."""
        group, data = self._joined(as_client=True), _encode(info, "a report")
        tag, deadline = secrets.randbits(63), time.monotonic() + as_number(timeout, "timeout")
        while (left := deadline - time.monotonic()) > 0:
            # Sending fails if the coordinator has left. Keep waiting: it may have answered already,
            # or may come back.
            self._post(self.clients, tag, data)
            with suppress(DeadlineError):
                while (message := _receive(group, min(left, _REPEAT_SECONDS)))[1] != tag:
                    pass
                return FLStrategy(*json.loads(message[2]))
        raise DeadlineError(f"the coordinator did not answer within {timeout} s")

    def query_fl_clients_info(self, *, timeout: float = 60) -> dict[int, Any]:
        """For the coordinator: returns, by client, the reports that it has not answered.

        It waits until every client that has not finished has reported, or for `timeout` seconds.
        """
        group = self._joined(as_client=False)
        deadline = time.monotonic() + as_number(timeout, "timeout")
        with suppress(DeadlineError):
            while True:
                # Once every client has reported, still read what has arrived: a client that has
                # rejoined may have sent a newer report.
                complete = len(self._reports.keys() | self._finished) == self.clients
                wait = 0 if complete else max(deadline - time.monotonic(), 0)
                client, tag, data = _receive(group, wait)
                if client in self._finished or self._answers.get(client, (None,))[0] == tag:
                    self._post(client, tag, self._answers[client][1])
                else:
                    self._reports[client] = tag, json.loads(data)
        return {client: info for client, (_, info) in sorted(self._reports.items())}

    def save_fl_strategy(self, strategies: Mapping[int, FLStrategy | str]) -> None:
        """For the coordinator: answers these clients' reports. The others go on waiting."""
        self._joined(as_client=False)
        answers = {}
        for client, given in strategies.items():
            strategy = FLStrategy(*([given] if isinstance(given, str) else given))
            choose(strategy.next_state, "next_state", dict.fromkeys(["join", "wait", "finish"]))
            if client not in self._reports:
                raise ArgumentError(f"client {client} has no report that awaits an answer")
            answers[client] = strategy.next_state, _encode(strategy, "a strategy")
        for client, (state, data) in answers.items():
            self._answers[client] = self._reports.pop(client)[0], data
            if state == "finish":
                self._finished.add(client)
            self._post(client, *self._answers[client])

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _joined(self, as_client: bool) -> _native.Group:
        if as_client == (self.client_id is None):
            raise ArgumentError(
                f"that call is for {'a client' if as_client else 'the coordinator'}"
            )
        if self._group is None:
            raise Error("the communicator is not running; start it first")
        return self._group

    def _post(self, rank: int, tag: int, data: bytes) -> None:
        """Sends, and ignores errors, since the recipient may have left.

        If the whole group has failed, the next receive raises.
        """
        with suppress(Error):
            self._joined(self.client_id is not None).send(rank, tag, data)
