"""Lightning, Accelerate, Hugging Face's Trainer and torch.distributed.checkpoint, unchanged."""

import dataclasses
import functools
import multiprocessing
import re
import signal
import sys

import pytest
import torch
from torch.testing import assert_close

import framework_jobs
import sparsekv as skv
import sparsekv.torch as skt
import support
from framework_jobs import Job

pytestmark = pytest.mark.frameworks

TABLES = ["keyed", "sized", "distributed"]


@pytest.fixture(scope="module")
def launch():
    """Runs a job's ranks, and returns their results.

    Importing takes longer than a job. So each is forked from a process that has done the imports,
    and has opened no store.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pytest", "lightning", "transformers.trainer", "sparsekv.lightning", "sparsekv.torch.dcp"]
    )

    def launch(job, status=0):
        job.folder.mkdir(exist_ok=True)
        jobs = [dataclasses.replace(job, rank=rank) for rank in range(job.ranks)]
        ranks = [context.Process(target=framework_jobs.run, args=[each]) for each in jobs]
        for rank in ranks:
            rank.start()
        try:
            for rank in ranks:
                rank.join()
                error = job.folder / "error.txt"
                assert rank.exitcode == status, error.exists() and error.read_text()
        finally:
            for rank in ranks:
                rank.kill()
        return [torch.load(file) for file in sorted(job.folder.glob("result-*.pt"))]

    return launch


@pytest.fixture(scope="module")
def plain(launch, tmp_path_factory):
    @functools.cache
    def plain(program, **options):
        return launch(Job(program, tmp_path_factory.mktemp("plain"), **options))

    return plain


@pytest.fixture(params=["embedded", "servers"])
def addresses(request):
    return request.getfixturevalue("servers").addresses if request.param == "servers" else None


@pytest.fixture
def check(launch, plain, tmp_path):
    """Compares a whole run with the plain model's, and with one that is killed and resumed."""

    def check(program, tables, addresses, tolerance=1e-5, **options):
        job = Job(program, tmp_path / "whole", tables, addresses, **options)
        whole = launch(job)
        expected = plain(program, rule=job.rule, ranks=job.ranks, device=job.device)
        (last, best), *_ = whole
        assert (last - best).abs().max() > 3 * tolerance
        error = (torch.stack(whole[0]) - torch.stack(expected[0])).abs().max()
        print(f"{program}, {tables}: the outputs are within {error:.1e} of the plain model's")
        assert_close(whole, expected, atol=tolerance, rtol=0)

        job = dataclasses.replace(job, folder=tmp_path / "interrupted")
        launch(dataclasses.replace(job, phase="killed"), status=-signal.SIGKILL)
        assert_close(launch(dataclasses.replace(job, phase="resumed")), whole, atol=0, rtol=0)

    return check


@pytest.mark.parametrize("tables", TABLES)
@pytest.mark.parametrize("program", ["lightning", "accelerate", "trainer", "dcp", "dcp_stateful"])
def test_trains_clips_resumes_and_restores_the_best(check, program, tables, addresses):
    check(program, tables, addresses)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with CUDA")
@pytest.mark.parametrize("tables", ["keyed", "distributed"])
@pytest.mark.parametrize("program", ["lightning", "lightning_scaler", "accelerate", "trainer"])
def test_with_cuda(check, program, tables):
    check(program, tables, None, 1e-2 if "scaler" in program else 1e-5, device="cuda")


@pytest.mark.parametrize("tables", TABLES)
def test_dcp_with_an_optimizer_that_has_no_state(check, tables):
    """PyTorch then takes a step in the middle of each load, to fill the state."""
    check("dcp", tables, None, rule="sgd")


@pytest.mark.parametrize("tables", TABLES)
def test_dcp_on_two_ranks(check, tables, servers):
    check("dcp", tables, servers.addresses, ranks=2)


@pytest.mark.parametrize("program", ["lightning", "lightning_plugin", "accelerate", "trainer"])
def test_a_frameworks_own_ddp_on_two_ranks(check, program, servers):
    check(program, "keyed", servers.addresses, ranks=2, above_limit=program == "lightning_plugin")


@pytest.mark.parametrize("tables", ["keyed", "distributed"])
def test_lightning_with_a_grad_scaler(check, tables):
    check("lightning_scaler", tables, None, tolerance=1e-3)


@pytest.mark.parametrize("above_limit", [False, True], ids=["below", "above"])
@pytest.mark.parametrize("tables", ["keyed", "distributed"])
def test_lightnings_plugin(check, tables, addresses, above_limit, tmp_path):
    check("lightning_plugin", tables, addresses, above_limit=above_limit)
    # Each of the two runs keeps the rows of its best checkpoint and of its last, and no others.
    saves = list(tmp_path.rglob("*.ckpt.rows-*"))
    assert len(saves) == 4
    assert all(save.parent.name.startswith("rows-of-") == bool(addresses) for save in saves)


@pytest.mark.parametrize("tables", ["keyed", "distributed"])
def test_accelerate_above_the_limit_with_save_checkpoint(check, tables, addresses):
    check("accelerate_by_store", tables, addresses, above_limit=True)


@pytest.mark.parametrize("tables", TABLES)
@pytest.mark.parametrize("program", ["lightning", "accelerate", "trainer", "dcp"])
def test_a_frameworks_own_save_above_the_limit_says_what_to_do(launch, program, tables, tmp_path):
    launch(Job(program, tmp_path, tables, above_limit=True), status=1)
    assert "with sparsekv.torch.save_checkpoint" in (tmp_path / "error.txt").read_text()


def test_the_lightning_example_learns_and_resumes(tmp_path):
    def error_after(epochs):
        example = support.ROOT / "examples/lightning_ratings.py"
        result = support.run([sys.executable, example, tmp_path, "--epochs", epochs])
        return float(re.search(r"error is ([\d.]+)", result.stdout)[1]), result.stderr

    first, _ = error_after(1)
    second, log = error_after(4)
    print(f"the squared error is {first} after one epoch, and {second} after four")
    assert second < min(first, 0.1)  # Guessing gives 1.
    assert f"Restored all states from the checkpoint at {tmp_path}/last.ckpt" in log


def test_distilbert_with_its_words_in_the_store(kv, tmp_path):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    tokenize = functools.partial(
        AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt"
    )
    words = ["good", "bad", "wonderful", "dull", "funny", "slow", "moving", "silly", "fine", "poor"]
    probe = tokenize([" ".join(words), "an unseen sentence"])

    def logits(model):
        with torch.no_grad():
            return model.eval()(**probe).logits

    def program(stored):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(name)
        if stored:
            table = model.get_input_embeddings()
            variable = kv.create_sparse("words", table.embedding_dim, optimizer=skv.SGD(lr=0.01))
            model.set_input_embeddings(
                skt.Embedding.from_pretrained(
                    variable, table.weight, freeze=False, padding_idx=table.padding_idx
                )
            )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer = skt.SparseOptimizer(model, dense=optimizer) if stored else optimizer
        before, first_rows, losses = logits(model), word_table(model).clone(), []
        model.train()
        for number, word in enumerate(words):
            labels = torch.tensor([number % 2] * 2)
            loss = model(**tokenize([word, f"a {word} film"]), labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        moved = word_table(model) - first_rows
        return model, {
            "first outputs": before,
            "losses": torch.stack(losses),
            "last outputs": logits(model),
            "the rows' changes": moved,
        }

    def word_table(model):
        return model.state_dict()["distilbert.embeddings.word_embeddings.weight"]

    expected = program(stored=False)[1]
    model, found = program(stored=True)
    for what, value in found.items():
        error, size = (value - expected[what]).abs().max(), value.abs().max()
        print(f"{what}: at most {size:.1e}, and within {error:.1e} of the plain model's")
    assert found["first outputs"].equal(expected["first outputs"])
    assert expected["the rows' changes"].abs().max() > 1e-4
    assert_close(found, expected, atol=1e-5, rtol=0)

    model.save_pretrained(tmp_path)
    reloaded, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert type(reloaded.get_input_embeddings()) is torch.nn.Embedding
    assert logits(reloaded).equal(found["last outputs"])
