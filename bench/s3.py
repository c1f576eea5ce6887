"""Saves to SeaweedFS on loopback, beside saves to the local disk."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import sparsekv as skv
from bench.figures import ROOT, Cell

ROWS, DIM = 1_000_000, 64
TRIALS = 3


def measure() -> Iterator[Cell]:
    """SeaweedFS looks for other addresses, so this runs in a network that has only loopback."""
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    output = subprocess.check_output(
        [*command, "sh", sys.executable, "-m", "bench.s3"],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests/python")},
    )
    yield from (Cell(**json.loads(line)) for line in output.splitlines())


def _seconds(call: Callable[[str], object], place: str) -> float:
    began = time.monotonic()
    call(place)
    return time.monotonic() - began


def _cells(root: Path) -> Iterator[Cell]:
    with skv.LargeScaleKV(memory="4GiB") as kv:
        emb = kv.create_sparse("emb", DIM)
        for keys in np.arange(ROWS).reshape(-1, 100_000):
            emb.push(keys, np.ones((len(keys), DIM), np.float32))
        places = {"S3": "s3://bucket/save", "Local disk": str(root / "save")}
        megabytes = kv.save_all(root / "first").bytes_written / 1e6
        for line, call in ("Save", kv.save_all), ("Load", kv.load_all):
            trials = [
                [megabytes / _seconds(call, p) for p in places.values()] for _ in range(TRIALS)
            ]
            for column, rates in zip(places, np.transpose(trials), strict=True):
                yield Cell("MB a second", line, column, rates.tolist())
            yield Cell("MB a second", line, "Ratio", [s3 / local for s3, local in trials])


if __name__ == "__main__":
    from s3_support import environment, s3_server

    with tempfile.TemporaryDirectory() as root, s3_server("seaweedfs", Path(root)) as (endpoint, _):
        os.environ.update(environment(endpoint))
        for cell in _cells(Path(root)):
            print(json.dumps(dataclasses.asdict(cell)))
