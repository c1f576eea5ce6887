"""The fixtures and options that all of the Python tests share."""

import itertools
import os
import re
import signal
from pathlib import Path

import pytest

import sparsekv as skv
from support import Servers

# The tests run side by side on few cores, and all traffic stays on loopback.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
# A shell's background job ignores SIGINT, and its children inherit that. Installing a handler
# restores the default for the children, to which some tests send SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--matching", default=".", help="run the tests whose names match this regex")


def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if re.search(config.option.matching, item.nodeid)]


@pytest.fixture
def kv():
    with skv.LargeScaleKV() as store:
        yield store


@pytest.fixture
def servers(tmp_path):
    with Servers(tmp_path, 2) as group:
        yield group


@pytest.fixture
def client(servers):
    with skv.connect(servers.addresses) as store:
        yield store


@pytest.fixture
def spilling(tmp_path):
    with skv.LargeScaleKV(tmp_path / "data", memory="16MiB") as store:
        yield store


@pytest.fixture(params=["kv", "spilling", "client"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(
    params=[*itertools.product(["keyed", "sized", "distributed"], ["kv", "client"])], ids="-".join
)
def build(request):
    """Builds the model of twins.py with stored tables, in each way and on each kind of store."""
    import twins  # Here, since most tests need no PyTorch.

    how, store = request.param[0], request.getfixturevalue(request.param[1])
    if how != "distributed":
        yield twins.WithModules(store, sized=how == "sized")
        return
    yield (builder := twins.Distributed(store))
    builder.close()


def real_data(relative, what):
    """Returns a path in the folder of other people's data, or skips the test if it is not there."""
    folder = os.environ.get("SPARSEKV_TEST_DATA")
    if not folder or not Path(folder, relative).exists():
        pytest.skip(f"set SPARSEKV_TEST_DATA to a folder that has {relative} ({what})")
    return Path(folder, relative).absolute()


@pytest.fixture
def embeddings():
    return real_data("embeddings/", "gensim's test data")


@pytest.fixture
def movielens():
    return real_data("movielens/ratings.csv", "from MovieLens's ml-latest-small")


@pytest.fixture
def paddle_data():
    return real_data("paddle/", "sample files from PaddleFleetX and PaddleRec")
