"""Clients that know only the protocol of release 0.1.0."""

import json

import grpc
import numpy as np
import pytest

from cluster_support import KEYS, ONES, common_catalog, create_filled, plain_call, values

SPEC = {"dim": 1, "optimizer": {"type": "sgd", "lr": 1}, "initializer": {"type": "constant"}}


def rows_of(keys):
    section = {"variable": "emb", "key_count": len(keys), "columns": ["weights"]}
    return {"sections": [section], "keys": np.array(keys, "<u8").tobytes()}


def read(server, keys):
    return np.frombuffer(plain_call(server, "Read", **rows_of(keys)).values, "<f4").tolist()


def owns(server, key):
    try:
        read(server, [key])
    except grpc.RpcError as refusal:
        assert refusal.code() == grpc.StatusCode.INVALID_ARGUMENT
        return False
    return True


@pytest.mark.parametrize("founded", [False, True])
def test_a_plain_client_creates_pushes_and_drops_beside_ours(servers, founded, request):
    if founded:
        create_filled(request.getfixturevalue("client"), "other")
    for server in servers:
        plain_call(server, "Create", variable="emb", spec=json.dumps(SPEC))
    shares = [[key for key in KEYS if owns(server, key)] for server in servers]
    assert sorted(shares[0] + shares[1]) == KEYS.tolist()

    def push(sequence, retry=False):
        for index, (server, keys) in enumerate(zip(servers, shares, strict=True)):
            session = {"server_index": index, "server_count": 2}
            session |= {"writer": 7, "sequence": sequence, "retry": retry}
            gradients = np.full(len(keys), -1, "<f4").tobytes()
            plain_call(server, "Write", session=session, values=gradients, **rows_of(keys))

    push(1)
    push(1, retry=True)
    client = request.getfixturevalue("client")
    assert values(client["emb"]) == {1}
    client.save_all("save")
    client["emb"].push(KEYS, -10 * ONES)
    client.load_all("save")
    push(2)
    for server, keys in zip(servers, shares, strict=True):
        assert read(server, keys) == [2] * len(keys)

    for server in servers:
        plain_call(server, "Drop", variable="emb")
    assert "emb" not in client and "emb" not in common_catalog(servers)


@pytest.mark.parametrize("method", ["Step", "Meet"])
def test_our_own_old_client_is_told_to_upgrade(servers, method):
    request = {
        "Step": {"job": 1, "command": {"json": b'{"job": "save"}'}},
        "Meet": {"session": {"membership": {"group": "trainers"}}, "join": {"size": 1}},
    }[method]
    with pytest.raises(grpc.RpcError, match=r"older than the server.*upgrade the client"):
        plain_call(servers[0], method, **request)
