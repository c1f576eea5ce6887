"""One training program for each framework. Each runs in a process of its own.

A program is the same for the plain model and for a stored one. It trains with clipping and a
schedule, saves after each epoch, and returns the outputs of the last model and of the best.
"""

import contextlib
import os
import signal
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import sparsekv as skv
import sparsekv.torch as skt
import twins
from twins import outputs

EPOCHS, STEPS_PER_EPOCH, BATCH = 4, 3, 8
BEST_EPOCH = 1
# This is after the third epoch's checkpoint and one more step, which the resumed run must undo.
FATAL_STEP = 11
MAX_NORM = 0.5
RULES = {
    "adagrad": (twins.adagrad, None),
    "sgd": (lambda parameters: torch.optim.SGD(parameters, lr=0.2), skv.SGD(lr=0.2)),
}


@dataclass(frozen=True)
class Job:
    program: str
    folder: Path
    tables: str = "plain"  # Or "keyed", "sized" or "distributed", as in twins.py.
    servers: str | None = None
    phase: str = "whole"  # Or "killed", and then "resumed".
    rule: str = "adagrad"
    above_limit: bool = False
    device: str = "cpu"
    rank: int = 0
    ranks: int = 1

    @property
    def resumes(self):
        return self.phase == "resumed"

    def before_step(self, number):
        if self.phase == "killed" and number == FATAL_STEP:
            if self.ranks > 1:
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def examples(job):
    shape, generator = (STEPS_PER_EPOCH * BATCH * job.ranks, 3), torch.Generator().manual_seed(0)
    return torch.randint(twins.ROWS, shape, generator=generator)


def loss_of(model, keys):
    return (model(keys) - keys[:, :1].sin()).square().mean()


def score(epoch):
    """Stands for a validation loss. Its minimum is not at the end, so "best" must go back."""
    return float(abs(epoch - BEST_EPOCH))


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def lightning(job, store, model, optimizer, plugins=()):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, keys):
            job.before_step(self.global_step + 1)
            return loss_of(self.model, keys)

        def validation_step(self, keys):
            self.log("score", score(self.current_epoch))

        def configure_optimizers(self):
            return [optimizer], [schedule(optimizer)]

    # The second keeps only the latest checkpoint.
    best = ModelCheckpoint(job.folder / "best", monitor="score")
    last = ModelCheckpoint(job.folder / "last", "last", enable_version_counter=False)
    trainer = lightning.Trainer(
        accelerator=job.device,
        devices=job.ranks,
        max_epochs=EPOCHS,
        gradient_clip_val=MAX_NORM,
        callbacks=[best, last],
        plugins=list(plugins),
        logger=False,
        enable_progress_bar=False,
    )
    module, data = Module(), DataLoader(examples(job), BATCH)
    start = job.folder / "last/last.ckpt" if job.resumes else None
    trainer.fit(module, data, data, ckpt_path=start)
    at_end = outputs(model)
    trainer.validate(module, data, ckpt_path="best", verbose=False)
    return at_end, outputs(model)


def lightning_plugin(job, store, model, optimizer):
    from sparsekv.lightning import CheckpointIO

    plugin = CheckpointIO(store, job.servers and f"rows-of-{job.folder.name}")
    return lightning(job, store, model, optimizer, [] if job.tables == "plain" else [plugin])


def lightning_scaler(job, store, model, optimizer):
    from lightning.pytorch.plugins import MixedPrecision

    # The first steps overflow at this scale, and so are skipped.
    scaler = torch.amp.GradScaler(job.device, init_scale=2.0**18, growth_interval=4)
    precision = MixedPrecision("16-mixed", job.device, scaler)
    result = lightning(job, store, model, optimizer, [precision])
    assert scaler.get_scale() < 2.0**18
    return result


def accelerate(job, store, model, optimizer, by_store=False):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=job.device == "cpu", gradient_accumulation_steps=2)
    model, optimizer, data, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(examples(job), BATCH // 2), schedule(optimizer)
    )
    save, load = accelerator.save_state, accelerator.load_state
    if by_store:
        parts = [model, optimizer, scheduler]

        def save(path):
            skt.save_checkpoint(store, path, [part.state_dict() for part in parts])

        def load(path):
            for part, state in zip(parts, skt.load_checkpoint(store, path), strict=True):
                part.load_state_dict(state)

    first = FATAL_STEP // STEPS_PER_EPOCH if job.resumes else 0
    if job.resumes:
        load(job.folder / f"epoch-{first - 1}")
    for epoch in range(first, EPOCHS):
        for number, keys in enumerate(data):
            job.before_step(epoch * STEPS_PER_EPOCH + number // 2 + 1)
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, keys))
                if accelerator.sync_gradients:
                    assert accelerator.clip_grad_norm_(model.parameters(), MAX_NORM) > 0
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        save(job.folder / f"epoch-{epoch}")
        accelerator.wait_for_everyone()
    at_end = outputs(model)
    load(job.folder / f"epoch-{BEST_EPOCH}")
    return at_end, outputs(model)


def accelerate_by_store(job, store, model, optimizer):
    return accelerate(job, store, model, optimizer, by_store=job.tables != "plain")


def trainer(job, store, model, optimizer):
    import transformers

    class WithLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, keys, labels):
            return {"loss": loss_of(self.model, keys), "logits": self.model(keys)}

    class Watcher(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            job.before_step(state.global_step + 1)

        def on_step_end(self, args, state, control, **_):
            self.latest = outputs(model)

    arguments = transformers.TrainingArguments(
        job.folder,
        use_cpu=job.device == "cpu",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        max_grad_norm=MAX_NORM,
        warmup_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        greater_is_better=False,
        report_to="none",
        disable_tqdm=True,
    )
    data, watcher = [{"keys": keys, "labels": 0} for keys in examples(job)], Watcher()
    trainer = transformers.Trainer(
        WithLoss(),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"score": score(round(trainer.state.epoch) - 1)},
        callbacks=[watcher],
        optimizers=(optimizer, None),
    )
    trainer.train(resume_from_checkpoint=job.resumes)
    return watcher.latest, outputs(model)


def dcp(job, store, model, optimizer, stateful=False):
    """Tables whose number of rows may change get our planner, and the others PyTorch's."""
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    from sparsekv.torch.dcp import LoadPlanner

    if job.ranks > 1 and job.tables != "distributed":
        model = torch.nn.parallel.DistributedDataParallel(model)
    scheduler = schedule(optimizer)

    def state():
        parts = (model, optimizer) if stateful else get_state_dict(model, optimizer)
        return {"model": parts[0], "optimizer": parts[1], "scheduler": scheduler}

    def load(epoch):
        target, planner = state(), LoadPlanner() if job.tables == "keyed" else None
        checkpoint.load(target, checkpoint_id=job.folder / f"epoch-{epoch}", planner=planner)
        if not stateful:
            states = {"model_state_dict": target["model"], "optim_state_dict": target["optimizer"]}
            set_state_dict(model, optimizer, **states)

    first = FATAL_STEP // STEPS_PER_EPOCH if job.resumes else 0
    if job.resumes:
        load(first - 1)
    for epoch in range(first, EPOCHS):
        for number, keys in enumerate(examples(job)[job.rank :: job.ranks].split(BATCH)):
            job.before_step(epoch * STEPS_PER_EPOCH + number + 1)
            loss_of(model, keys).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        checkpoint.save(state(), checkpoint_id=job.folder / f"epoch-{epoch}")
    at_end = outputs(model)
    load(BEST_EPOCH)
    return at_end, outputs(model)


def dcp_stateful(job, store, model, optimizer):
    return dcp(job, store, model, optimizer, stateful=True)


def build(job, stack):
    """Returns the store, the model and its optimizer. A resumed run starts from other weights."""
    arguments = int(job.resumes), *RULES[job.rule]
    if job.tables == "plain":
        return None, *twins.Plain()(*arguments)
    store = stack.enter_context(skv.connect(job.servers) if job.servers else skv.LargeScaleKV())
    if not job.resumes and job.rank == 0:
        for name in store.variables():
            store.drop(name)
    if job.ranks > 1:
        dist.barrier()
    if job.tables == "distributed":
        model, optimizer = twins.Distributed(store)(*arguments)
        stack.callback(optimizer.close)
        return optimizer.communicator, model, optimizer
    if job.ranks > 1:
        store = stack.enter_context(skv.Communicator(store, "sync"))
    model, optimizer = twins.WithModules(store, sized=job.tables == "sized")(*arguments)
    if job.resumes and job.tables == "keyed":
        # The table to load into then has another number of rows than the saved one.
        model.bag.variable.assign([-7], torch.ones(1, twins.DIM))
    return store, model, optimizer


def run(job):
    """Leaves the program's result in the job's folder, or else its error's text."""
    warnings.filterwarnings("error", module="sparsekv")
    if job.above_limit:
        os.environ["SPARSEKV_STATE_DICT_LIMIT"] = str(twins.ROWS * twins.DIM * 4 // 10)
    if job.ranks > 1:
        rank, ranks = str(job.rank), str(job.ranks)
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
        # The frameworks want these set, though they use the group that is made here.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        meeting = (job.folder / f"ranks-{job.phase}").as_uri()
        dist.init_process_group("gloo", meeting, rank=job.rank, world_size=job.ranks)
    try:
        with contextlib.ExitStack() as stack:
            result = globals()[job.program](job, *build(job, stack))
            if job.ranks > 1:
                dist.barrier()
    except BaseException as error:  # The errors of torch.distributed.checkpoint are no Exceptions.
        (job.folder / "error.txt").write_text(str(error))
        raise
    torch.save(result, job.folder / f"result-{job.rank}.pt")
