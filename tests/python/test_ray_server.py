"""How Ray's actor watches its server start. It needs no cluster; ray_job.py has one."""

import os
from types import SimpleNamespace

import pytest
import ray

import sparsekv as skv
import sparsekv.ray


@pytest.fixture
def starting(tmp_path, monkeypatch):
    """An actor, and the file through which the test says what its server prints."""
    os.mkfifo(lines := tmp_path / "lines")
    (command := tmp_path / "server").write_text(f"#!/bin/sh\nexec cat '{lines}'\n")
    command.chmod(0o700)
    monkeypatch.setattr(sparsekv.ray, "COMMAND", command)
    context = SimpleNamespace(was_current_actor_reconstructed=False)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    actor = sparsekv.ray._ServerActor([], "token")
    actor._stopping = True  # Otherwise the actor would end this process when its server ends.
    with lines.open("w", buffering=1) as output:
        yield actor, output


def test_each_advance_of_a_recovery_starts_the_timeout_again(starting, monkeypatch):
    actor, output = starting
    lines = [f"[info] recovering data: {share}% of 9 GiB" for share in (0, 0, 70)]
    lines.append("listening on 127.0.0.1:1")
    answers = []

    def get(advances, timeout):
        print(lines.pop(0), file=output)
        answers.append(actor.wait(advances))
        return answers[-1]

    monkeypatch.setattr(ray, "get", get)
    sparsekv.ray._wait_until_listening(SimpleNamespace(wait=SimpleNamespace(remote=int)), 1)
    assert answers == [1, 2, 3, None]
    assert actor.stop() != 0


def test_a_server_that_ends_as_it_starts_says_why(starting):
    actor, output = starting
    print("recovering data: 1% of 9 GiB\nthe disk is gone", file=output)
    output.close()
    with pytest.raises(skv.Error, match=r"^the disk is gone$"):
        actor.pid()
