"""sparsekv launch, and sparsekv train under it."""

import json
import os
import random
import select
import signal
import subprocess

import pytest

from support import COMMAND, python_command, run, started

MODES = ["sync", "async", "half_async", "geo"]


def launch(*command, flags=()):
    return [COMMAND, "launch", "--servers=2", "--trainers=2", *flags, "--", *command]


def report(command):
    [line] = run(command).stdout.splitlines()
    return json.loads(line.removeprefix("[trainer 0] "))


def test_trainers_get_their_places_a_token_and_their_arguments_untouched(tmp_path):
    code = """
        import os, sys, sparsekv as skv
        kv = skv.connect()
        kv.create_sparse("emb", 1).push([int(os.environ["RANK"])], [1])
        try:
            skv.connect(token="")
        except PermissionError:
            print(os.environ["WORLD_SIZE"], sys.argv[1:], end="")
        print("to stderr", file=sys.stderr)
    """
    words = ["[1,2]", "$HOME; x", "", "--servers", "--"]
    result = run(launch(*python_command(code, *words), flags=["--dir", tmp_path]))
    assert sorted(result.stdout.splitlines()) == [f"[trainer {r}] 2 {words}" for r in range(2)]
    assert "[trainer 1] to stderr\n" in result.stderr
    assert "[server 1] " in result.stderr
    code = "import sparsekv; print(sparsekv.connect().size('emb'))"
    assert "[trainer 0] 2\n" in run(launch(*python_command(code), flags=["--dir", tmp_path])).stdout


def test_failures_are_named():
    assert "cannot run no-such-program" in run(launch("no-such-program"), status=1).stderr
    assert "lots" in run(launch("true", flags=["--memory=lots"]), status=1).stderr
    assert "COMMAND" in run([COMMAND, "launch"], status=2).stderr


@pytest.mark.parametrize("ending", ["done", "crash", signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(ending, tmp_path):
    code = """
        import os, subprocess, sys
        daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        siblings = open(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read()
        print(daemon.pid, os.getpid(), os.getppid(), siblings)
        sys.exit(int(open(sys.argv[1] + os.environ["RANK"]).read()))
    """
    for rank in range(2):
        os.mkfifo(tmp_path / f"exit{rank}")
    with started(
        launch(*python_command(code, tmp_path / "exit")), stderr=subprocess.PIPE
    ) as launcher:
        pids = {int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()[2:]}
        assert len(pids) == 7
        handles = [os.pidfd_open(pid) for pid in pids]
        if ending == "done":
            (tmp_path / "exit0").write_text("0")
        if isinstance(ending, str):
            (tmp_path / "exit1").write_text("0" if ending == "done" else "3")
        else:
            launcher.send_signal(ending)
        errors = launcher.communicate()[1]
        assert (launcher.returncode == 0) == (ending == "done")
        assert ("trainer 1 exited with status 3" in errors) == (ending == "crash")
    for handle in handles:
        assert select.select([handle], [], [], 60)[0]
        os.close(handle)


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    rng = random.Random(0)
    with open(tmp_path_factory.mktemp("data") / "clicks.csv", "w") as file:
        print("label,user,item", file=file)
        for _ in range(30_001):
            user, item = rng.randrange(100), rng.randrange(100)
            print(int(user + item > rng.gauss(100, 30)), user, item, sep=",", file=file)
    return file.name


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_learns_and_scores_all_trainers_examples(clicks, mode, threads):
    alone = report([COMMAND, "train", clicks, "--json"])
    together = report(
        launch("sparsekv", "train", clicks, "--json", "--mode", mode, "--threads", threads)
    )
    assert (together["trainers"], together["held_out"]) == (2, alone["held_out"])
    assert together["auc"] == pytest.approx(alone["auc"], abs=0.01)


def test_the_score_of_two_trainers_is_that_of_one_on_the_same_model(clicks, tmp_path):
    train = [COMMAND, "train", clicks, "--json"]
    together = report(launch(*train, "--save", "save", flags=["--save-root", tmp_path]))
    alone = report([*train, "--store", tmp_path / "save", "--epochs=0", "--threads=2"])
    assert (alone["auc"], alone["logloss"]) == (together["auc"], pytest.approx(together["logloss"]))
    assert "servers" in run(train, env={"WORLD_SIZE": "2"}, status=1).stderr


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_keeps_its_auc_on_movielens(movielens, mode, record_property):
    train = [COMMAND, "train", movielens, "--json", "--label=rating", "--positive-from=4"]
    train += ["--ignore=timestamp"]
    auc = report(launch(*train, "--mode", mode))["auc"]
    record_property("auc", auc)
    assert auc == pytest.approx(report(train)["auc"], abs=0.01)
