"""Times loads and dumps of a table that is ten times the size of the memory budget."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.figures import COMMAND, Cell

MEMORY_MIB, DIM, ROWS, PIECE = 256, 64, 10_500_000, 10_500


def generate(path: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    keys = {"dtype": "I64", "shape": [rows], "data_offsets": [0, 8 * rows]}
    weights = {
        "dtype": "F32",
        "shape": [rows, DIM],
        "data_offsets": [8 * rows, (8 + 4 * DIM) * rows],
    }
    header = json.dumps({"keys": keys, "weights": weights}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for first in range(0, rows, PIECE):
            file.write(np.arange(first, first + PIECE) * 7919)
        for _ in range(0, rows, PIECE):
            file.write(rng.standard_normal((PIECE, DIM), np.float32))


def timed(*arguments: str | Path) -> tuple[float, float]:
    """Runs a sparsekv command. Returns its seconds, and its peak resident memory in MiB."""
    os.sync()
    # Reset this process's peak memory. The child inherits it, and other benchmarks have raised it.
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    command = [COMMAND, *arguments, "--memory", f"{MEMORY_MIB}MiB"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise subprocess.CalledProcessError(status, command)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def run(rows: int) -> dict[str, tuple[float, float]]:
    with tempfile.TemporaryDirectory() as directory:
        tensors, text = Path(directory) / "t.safetensors", Path(directory) / "t.csv"
        first, second = Path(directory) / "first", Path(directory) / "second"
        generate(tensors, rows)
        figures = {"Load safetensors": timed("load", first, "t", tensors, "--optimizer", "sgd")}
        tensors.unlink()
        figures["Dump safetensors"] = timed("dump", first, "t", tensors)
        tensors.unlink()
        figures["Dump CSV"] = timed("dump", first, "t", text)
        figures["Load CSV"] = timed("load", second, "t", text, "--optimizer", "sgd")
        text.unlink()
        figures["Diff"] = timed("diff", first, second)
        return figures


def measure() -> Iterator[Cell]:
    small, large = run(ROWS // 10), run(ROWS)
    for name, (seconds, peak) in large.items():
        yield Cell("Work", name, "Seconds", [seconds])
        yield Cell("Work", name, "Most resident, MiB", [peak], at_most=MEMORY_MIB)
        ratio = seconds / small[name][0]
        yield Cell("Work", name, "Times a tenth's", [ratio], at_most=13, aim=11)
