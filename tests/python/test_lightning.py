"""The Lightning plug-in. test_frameworks.py has whole runs that are killed and resumed."""

import argparse
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

import sparsekv as skv
import sparsekv.torch as skt
from support import PLAIN_SGD, contents

# Lightning advises on data loaders and on folders that are not empty.
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def plugin(kv):
    from sparsekv.lightning import CheckpointIO  # Here, since the import takes seconds.

    kv.create_sparse("emb", 1, **PLAIN_SGD).assign([1], [[1]])
    return CheckpointIO(kv)


def saves_in(folder):
    return sorted(path.name.rpartition(".")[0] for path in folder.glob("*.rows-*"))


def test_saves_prunes_and_resumes_above_the_limit(tmp_path, monkeypatch):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from sparsekv.lightning import CheckpointIO

    monkeypatch.setenv("SPARSEKV_STATE_DICT_LIMIT", "16")

    class Module(lightning.LightningModule):
        def __init__(self, kv):
            super().__init__()
            torch.manual_seed(0)
            self.bag = skt.EmbeddingBag(kv.create_sparse("emb", 4, optimizer=skv.Adam(), seed=1))
            self.head = torch.nn.Linear(4, 1)

        def training_step(self, keys):
            return (self.head(self.bag(keys)) - 1).square().mean()

        def configure_optimizers(self):
            return skt.SparseOptimizer(self, dense=torch.optim.Adam(self.parameters()))

    def fit(folder, epochs, start=None):
        with skv.LargeScaleKV() as kv:
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=epochs,
                callbacks=[ModelCheckpoint(folder, "{epoch}", save_last=True)],
                plugins=[CheckpointIO(kv)],
                logger=False,
                enable_progress_bar=False,
            )
            module = Module(kv)
            trainer.fit(module, DataLoader(torch.arange(12).view(4, 3), 2), ckpt_path=start)
            return contents(kv["emb"]), module.head.weight.tolist()

    folder = tmp_path / "resumed"
    halfway = fit(folder, 2)
    assert halfway != fit(folder, 4, folder / "last.ckpt") == fit(tmp_path / "whole", 4)
    assert saves_in(tmp_path / "whole") == ["epoch=3.ckpt", "last.ckpt"]
    for weights_only in (None, False):
        with pytest.raises(skv.FileError, match="as ckpt_path to a Trainer that has the plug-in"):
            Module.load_from_checkpoint(folder / "last.ckpt", weights_only=weights_only)


def test_a_failed_save_leaves_the_last_checkpoint(plugin, kv, tmp_path):
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "a.ckpt")
    kv["emb"].assign([1], [[2]])
    (tmp_path / ".a.ckpt.tmp").mkdir()  # The new rows are saved, but the file cannot be replaced.
    with pytest.raises(IsADirectoryError):
        plugin.save_checkpoint({"epoch": 2}, tmp_path / "a.ckpt")
    assert plugin.load_checkpoint(tmp_path / "a.ckpt") == {"epoch": 1}
    assert contents(kv["emb"]) == {1: [1]}


@pytest.mark.parametrize("alias", [lambda file, new: new.symlink_to(file), shutil.copy])
def test_a_link_or_a_copy_loads_and_does_not_own_the_rows(plugin, tmp_path, alias):
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "a.ckpt")
    alias(tmp_path / "a.ckpt", tmp_path / "b.ckpt")
    assert plugin.load_checkpoint(tmp_path / "b.ckpt") == {"epoch": 1}
    plugin.remove_checkpoint(tmp_path / "b.ckpt")
    assert saves_in(tmp_path) == ["a.ckpt"]
    plugin.remove_checkpoint(tmp_path / "a.ckpt")
    assert not list(tmp_path.iterdir())


def test_the_folder_may_move(plugin, tmp_path):
    plugin.save_checkpoint({"epoch": 1}, tmp_path / "old/a.ckpt")
    (tmp_path / "old").rename(tmp_path / "new")
    assert plugin.load_checkpoint(tmp_path / "new/a.ckpt") == {"epoch": 1}


def test_an_ordinary_file_loads_and_is_removed(plugin, tmp_path):
    torch.save({"epoch": 1}, tmp_path / "a.ckpt")
    assert plugin.load_checkpoint(tmp_path / "a.ckpt") == {"epoch": 1}
    plugin.remove_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(tmp_path / "a.ckpt")


def test_objects_load_only_without_weights_only(plugin, tmp_path):
    checkpoint = {"hyper_parameters": argparse.Namespace(dim=4)}
    with pytest.warns(UserWarning, match="allow_pickle"):
        plugin.save_checkpoint(checkpoint, tmp_path / "a.ckpt")
    with pytest.raises(skv.FileError, match="weights_only=False"):
        plugin.load_checkpoint(tmp_path / "a.ckpt")
    assert plugin.load_checkpoint(tmp_path / "a.ckpt", weights_only=False) == checkpoint


def test_a_url_is_refused(plugin):
    with pytest.raises(skv.ArgumentError, match="local files"):
        plugin.save_checkpoint({}, "memory://a.ckpt")
