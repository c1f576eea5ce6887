"""A client's token reaches other processes, and no file. ray_job.py has the same for Ray."""

import pickle
import sys

import pytest
import torch
from ray import cloudpickle

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, Servers, contents, run, run_python, tree

TOKEN = "the-secret-token"


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """Servers whose token is not in the environment."""
    with monkeypatch.context() as patch:
        patch.setenv("SPARSEKV_TOKEN", TOKEN)
        servers = Servers(tmp_path, 1)
    with servers:
        yield servers


@pytest.fixture
def model(guarded):
    with skv.connect(guarded.addresses, token=TOKEN) as client:
        yield skt.Embedding(client.create_sparse("emb", 1, **PLAIN_SGD))


def test_no_pickle_checkpoint_or_repr_has_the_token(model, tmp_path):
    client = model.variable.store
    for each in client, model.variable, model, vars(client)["_options"]:
        assert TOKEN.encode() not in pickle.dumps(each) + cloudpickle.dumps(each)
        assert TOKEN not in repr(each)
    torch.save(model, tmp_path / "model.pt")
    with pytest.warns(UserWarning, match="allow_pickle"):
        skt.save_checkpoint(client, "ckpt", {"model": model, "client": client})
    assert not any(TOKEN.encode() in data for data in tree(tmp_path).values())
    # This process still knows the token, so the loaded client works.
    assert len(skt.load_checkpoint(client, "ckpt", allow_pickle=True)["model"].variable) == 0


def test_a_client_from_a_file_needs_the_token_in_the_environment(model, tmp_path):
    (tmp_path / "emb").write_bytes(pickle.dumps(model.variable))
    code = "import pickle; pickle.load(open('emb', 'rb')).push([1], [1])"
    error = run_python(code, cwd=tmp_path, status=1).stderr
    assert "AccessError: a pickle does not hold the servers' token, so set SPARSEKV_TOKEN" in error
    run_python(code, cwd=tmp_path, env={"SPARSEKV_TOKEN": TOKEN})
    assert contents(model.variable) == {1: [-1]}


SPAWNING = """
import multiprocessing, sys, torch, sparsekv as skv, sparsekv.torch as skt

class Pushing(torch.utils.data.Dataset):
    def __init__(self, model):
        self.model = model
    def __len__(self):
        return 1
    def __getitem__(self, index):
        self.model.variable.push([1], [1])
        return index

def work(model):
    data = Pushing(model)
    list(torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="spawn"))

if __name__ == "__main__":
    model = skt.Embedding(skv.connect(sys.argv[1], token=sys.argv[2])["emb"])
    process = multiprocessing.get_context("spawn").Process(target=work, args=[model])
    process.start()
    process.join()
"""


def test_the_token_goes_to_a_spawned_process_and_on_to_its_loaders_worker(guarded, model, tmp_path):
    (script := tmp_path / "spawning.py").write_text(SPAWNING)
    errors = run([sys.executable, script, guarded.addresses, TOKEN]).stderr
    assert contents(model.variable) == {1: [-1]}, errors
