"""A follower of an int8 export, beside one of the same rows in float32."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import sparsekv as skv
from bench.figures import Cell, compare

DIM, BATCH = 64, 4096
SIZES = {"100,000 rows": 100_000, "4 million rows": 4_000_000}
DTYPES = ("int8", "float32")


def _million_keys_a_second(follower: skv.Store, batches: np.ndarray) -> float:
    emb, began, calls = follower["emb"], time.monotonic(), 0
    while (seconds := time.monotonic() - began) < 1:
        emb.pull(batches[calls % len(batches)])
        calls += 1
    return calls * BATCH / seconds / 1e6


def measure() -> Iterator[Cell]:
    generator, sizes = np.random.default_rng(0), {}
    for line, rows in SIZES.items():
        with contextlib.ExitStack() as stack:
            root, followers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
            with skv.LargeScaleKV(memory="4GiB") as kv:
                emb = kv.create_sparse("emb", DIM, optimizer=skv.SGD())
                for keys in np.arange(rows).reshape(-1, 100_000):
                    emb.assign(keys, generator.random((len(keys), DIM), np.float32))
                for dtype in DTYPES:
                    saved = kv.save_all(root / dtype, weights_only=True, dtype=dtype)
                    follower = stack.enter_context(
                        skv.open(root / dtype, follow=True, memory="4GiB")
                    )
                    held = follower.stats().variables["emb"].memory_bytes
                    followers[dtype] = follower
                    sizes[dtype] = {
                        "In the export": saved.bytes_written / rows,
                        "In memory": held / rows,
                    }
            batches = generator.integers(0, rows, (2000, BATCH))
            sides = {d: partial(_million_keys_a_second, followers[d], batches) for d in DTYPES}
            yield from compare("Million keys pulled a second", line, sides, 5, 1, None)
    for line, small in sizes["int8"].items():
        yield from (Cell("Bytes a row", line, dtype, [sizes[dtype][line]]) for dtype in DTYPES)
        yield Cell(
            "Bytes a row", line, "Percent", [100 * small / sizes["float32"][line]], at_most=33.3
        )
