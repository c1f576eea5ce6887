"""Server processes and scripts, for the tests."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import sparsekv as skv

ROOT = Path(__file__).parents[2]
COMMAND = Path(skv.__file__).parent / "_bin" / "sparsekv"
# With this spec, a row starts at 0 and pushing g subtracts g from it.
PLAIN_SGD = {"optimizer": skv.SGD(lr=1), "initializer": skv.Constant(0)}


class Server:
    """`sparsekv serve`, on a loopback port that it keeps across restarts."""

    def __init__(self, *flags, command=COMMAND):
        self.command = [command, "serve", *map(str, flags)]
        # Clients connect from 127.0.0.1, so they cannot take a port of 127.0.0.2 during a restart.
        self.address = "127.0.0.2:0"
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            [*self.command, "--listen", self.address], stdout=subprocess.PIPE, text=True
        )
        line = self.process.stdout.readline()
        assert line.startswith("listening on "), line
        self.address = line.split()[-1]

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Servers(list):
    """Servers with their data and their save root in one directory."""

    def __init__(self, root, count, *flags):
        super().__init__(
            Server(
                *("--dir", root / f"server-{index}", "--save-root", root, "--memory", "64MiB"),
                *("--index", index, "--count", count, *flags),
            )
            for index in range(count)
        )
        self.addresses = ",".join(server.address for server in self)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for server in self:
            if server.process.returncode is None:
                server.kill()


def python_command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(command, *, status=0, env=None, **options):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=options.pop("timeout", 300),
        env=os.environ | (env or {}),
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def cli(*arguments, **options):
    return run([COMMAND, *arguments], errors="surrogateescape", **options)


def saved(path, name="emb"):
    """The weights in a save or a stopped store, by key."""
    with skv.open(path, memory="64MiB") as store:
        return contents(store[name])


def tree(path):
    """Every file's bytes."""
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def isolated(command):
    """The command, in a network of its own that has only loopback."""
    unshare = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip("needs `unshare --map-root-user --net`; allow user namespaces, or run as root")
    code = """
        import fcntl, os, socket, struct, sys
        SIOCSIFFLAGS, IFF_UP = 0x8914, 1
        fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        os.execvp(sys.argv[1], sys.argv[1:])
    """
    return [*unshare, *python_command(code, *command)]


def run_python(code, *arguments, **options):
    return run(python_command(code, *arguments), **options)


@contextlib.contextmanager
def started(command, env=None, **options):
    """A process whose standard output is a pipe. It is killed at the end."""
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def contents(variable):
    """Every row's weights, by key."""
    return {
        int(key): row.tolist()
        for keys, rows in variable.scan()
        for key, row in zip(keys, rows, strict=True)
    }


def image(kv):
    """Each variable's counters, and its columns at fixed keys, some of which have no rows."""
    variables = {}
    for name, stats in kv.stats().variables.items():
        variable, columns = kv[name], list(stats.columns)
        if isinstance(variable, skv.DenseVariable):
            rows = variable.pull(columns=columns)
        else:
            rows = variable.pull([*range(-20, 60), 2**40, -(2**63)], columns=columns)
        counters = [stats.rows, stats.waiting_keys, stats.steps, stats.clock]
        variables[name] = {"counters": counters} | {c: v.tolist() for c, v in rows.items()}
    return variables


def fill_beyond_memory(kv):
    """Fills a store of 16 MiB, so that its other variables' rows spill to disk."""
    if "ballast" not in kv:
        kv.create_sparse("ballast", 1024, **PLAIN_SGD)
    for keys in np.arange(6000).reshape(-1, 500):
        kv["ballast"].push(keys, np.ones((500, 1024)))


def wait_until(condition):
    """Polls for a state that no event announces, and fails after a minute."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        os.sched_yield()


def editions(pattern, contents=Path.read_bytes):
    """The files that match, and each release's copy of them whose contents differ."""
    found = {}
    for root in [ROOT, *sorted(ROOT.glob("tests/fixtures/releases/*/manual"))]:
        for path in sorted(root.glob(pattern)):
            if text := contents(path):
                found.setdefault(text, str(path.relative_to(ROOT)))
    return list(found.values())


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
