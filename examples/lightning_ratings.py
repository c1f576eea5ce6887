"""Predicts ratings under Lightning, with the users' and the items' tables in a store.

python examples/lightning_ratings.py checkpoints --epochs 3
python examples/lightning_ratings.py checkpoints --epochs 6    # goes on from the last checkpoint
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

import sparsekv as skv
import sparsekv.torch as skt
from sparsekv.lightning import CheckpointIO


class Recommender(lightning.LightningModule):
    def __init__(self, kv):
        super().__init__()
        rule = skv.Adagrad(lr=0.2)
        self.users = skt.Embedding(kv.create_sparse("users", 8, optimizer=rule, seed=1))
        self.items = skt.Embedding(kv.create_sparse("items", 8, optimizer=rule, seed=2))
        self.head = torch.nn.Linear(8, 1)

    def loss(self, users, items, ratings):
        predicted = self.head(self.users(users) * self.items(items)).squeeze(1)
        return torch.nn.functional.mse_loss(predicted, ratings)

    def training_step(self, batch):
        return self.loss(*batch)

    def validation_step(self, batch):
        self.log("error", self.loss(*batch))

    def configure_optimizers(self):
        # Lightning optimises automatically only with one optimizer, so this one steps both halves.
        return skt.SparseOptimizer(self, dense=torch.optim.Adam(self.parameters(), lr=0.02))


def made_up_ratings(count):
    """A user likes the items whose number is even or odd like their own."""
    users, items = torch.randint(100, (2, count))
    ratings = torch.where(users % 2 == items % 2, 1.0, -1.0)
    return DataLoader(TensorDataset(users, items, ratings), batch_size=200)


parser = argparse.ArgumentParser()
parser.add_argument("folder", help="for the checkpoints")
parser.add_argument("--epochs", type=int, default=3)
arguments = parser.parse_args()
torch.manual_seed(0)
training, held_out = made_up_ratings(4000), made_up_ratings(400)

with skv.LargeScaleKV() as kv:
    model = Recommender(kv)
    trainer = lightning.Trainer(
        max_epochs=arguments.epochs,
        gradient_clip_val=1.0,  # Clips the tables' gradients too.
        callbacks=[ModelCheckpoint(arguments.folder, monitor="error", save_last=True)],
        # The store writes the rows itself. Tables below 1 GiB also work without the plug-in.
        plugins=[CheckpointIO(kv)],
        devices=1,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, training, held_out, ckpt_path="last")
    best = trainer.validate(model, held_out, ckpt_path="best", verbose=False)
    print(f"the best checkpoint's squared error is {best[0]['error']:.4f}")
