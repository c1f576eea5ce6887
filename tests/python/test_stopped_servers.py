"""The data directories of several stopped servers, read as one store."""

import shutil

import numpy as np
import pytest

import sparsekv as skv
from support import Servers, cli, contents, image, saved, tree


@pytest.fixture
def expected(tmp_path):
    """Leaves three killed servers' directories in tmp_path, and returns what their store held."""
    with Servers(tmp_path, 3) as servers, skv.connect(servers.addresses) as client:
        counted = client.create_sparse("counted", 2, admission=skv.MinCount(2), expiry=skv.Idle(9))
        counted.push([*range(50), *range(20)], np.ones((70, 2)))
        counted.shrink(now=100)
        client.create_sparse("ads", 3, accessor=skv.ClickThrough()).push(
            range(40), np.ones((40, 3)), show=np.arange(40) * 10
        )
        client.create_dense("w", np.arange(5000.0)).push(np.ones(5000))
        # This is more than the budget that reads it.
        client.create_sparse("emb", 512).assign(
            range(6000), np.arange(6000).repeat(512).reshape(-1, 512)
        )
        return image(client)


def test_the_folder_opens_as_one_store(expected, tmp_path, tmp_path_factory):
    before = tree(tmp_path)
    with skv.open(tmp_path, memory="16MiB") as store:
        assert image(store) == expected
        assert store["emb"].pull(range(6000))[:, -1].tolist() == list(range(6000))
        counted = contents(store["counted"])
    assert len(cli("dump", tmp_path, "counted", "-").stdout.splitlines()) == 1 + 20
    assert "6,000" in cli("inspect", tmp_path).stdout
    assert "is sound" in cli("verify", tmp_path).stdout
    cli("save", tmp_path, save := tmp_path_factory.mktemp("save"))
    assert saved(save, "counted") == counted
    assert "start them" in cli("shrink", tmp_path, "emb", status=1).stderr
    assert tree(tmp_path) == before


def test_one_servers_directory_must_be_asked_for(expected, tmp_path):
    with pytest.raises(skv.ArgumentError, match=r"only the rows of server 1 of 3.*partial"):
        skv.open(tmp_path / "server-1")
    assert "--partial" in cli("dump", tmp_path / "server-1", "emb", "-", status=1).stderr
    with skv.open(tmp_path / "server-1", memory="16MiB", partial=True) as part:
        assert 1500 < len(part["emb"]) < 2500


def test_a_missing_or_foreign_directory_is_an_error(expected, tmp_path, tmp_path_factory):
    shutil.rmtree(tmp_path / "server-2")
    with pytest.raises(skv.DataLossError, match="server-2 is missing"):
        skv.open(tmp_path)
    shutil.copytree(tmp_path / "server-1", tmp_path / "server-2")
    with pytest.raises(skv.ArgumentError, match="is the directory of server 1 of 3"):
        skv.open(tmp_path)
    shutil.rmtree(tmp_path / "server-2")
    with Servers(other := tmp_path_factory.mktemp("other"), 3):
        pass
    shutil.copytree(other / "server-2", tmp_path / "server-2")
    with pytest.raises(skv.DataLossError, match="from different clusters"):
        skv.open(tmp_path, memory="16MiB")
