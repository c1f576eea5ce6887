"""Loads and dumps a table of ten times the memory allowed. See docs/performance.md."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

COMMAND = Path(__file__).parents[1] / "build" / "bin" / "sparsekv"
MEMORY_MIB, DIM, ROWS, PIECE = 256, 64, 10_500_000, 10_500


def generate(path, rows):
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


def measure(*arguments):
    """Seconds, and the most MiB resident."""
    os.sync()
    start = time.perf_counter()
    command = [COMMAND, *arguments, "--memory", f"{MEMORY_MIB}MiB"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(process.stderr.read().decode())
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def run(rows):
    with tempfile.TemporaryDirectory() as directory:
        tensors, text = Path(directory) / "t.safetensors", Path(directory) / "t.csv"
        first, second = Path(directory) / "first", Path(directory) / "second"
        generate(tensors, rows)
        figures = {"load safetensors": measure("load", first, "t", tensors, "--optimizer", "sgd")}
        tensors.unlink()
        figures["dump safetensors"] = measure("dump", first, "t", tensors)
        tensors.unlink()
        figures["dump CSV"] = measure("dump", first, "t", text)
        figures["load CSV"] = measure("load", second, "t", text, "--optimizer", "sgd")
        text.unlink()
        figures["diff"] = measure("diff", first, second)
        return figures


small, large = run(ROWS // 10), run(ROWS)
print(f"{ROWS:,} rows of dim {DIM} ({ROWS * DIM * 4 >> 20} MiB) in {MEMORY_MIB} MiB, and a tenth")
met = True
for name, (seconds, peak) in large.items():
    ratio = seconds / small[name][0]
    good = peak <= MEMORY_MIB and (ratio < 13 or name == "diff")
    met &= good
    print(
        f"  {name:18}{seconds:6.1f} s {peak:4.0f} MiB {ratio:5.1f} times a tenth's",
        "ok" if good else "MISSED",
    )
sys.exit(0 if met else 1)
