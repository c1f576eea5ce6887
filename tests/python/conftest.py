import os
import re
import signal
from pathlib import Path

import pytest

import sparsekv as skv
from support import Servers

# The tests run side by side on few cores, and all traffic stays on loopback.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
# A background job ignores SIGINT, and so would the processes that tests send it to. A handler is
# not inherited.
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


@pytest.fixture
def embeddings():
    if "SPARSEKV_EMBEDDINGS" not in os.environ:
        pytest.skip("set SPARSEKV_EMBEDDINGS to a folder with gensim's test data")
    return Path(os.environ["SPARSEKV_EMBEDDINGS"])


@pytest.fixture
def movielens():
    if "SPARSEKV_MOVIELENS" not in os.environ:
        pytest.skip("set SPARSEKV_MOVIELENS to ml-latest-small's ratings.csv")
    return os.environ["SPARSEKV_MOVIELENS"]
