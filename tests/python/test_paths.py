"""A URL is refused wherever a path is taken."""

import os
from pathlib import Path

import pytest
import torch

import sparsekv as skv
import sparsekv.ray
import sparsekv.torch as skt
from sparsekv import fleet

CALLS = {
    "LargeScaleKV": lambda kv, url: skv.LargeScaleKV(url),
    "open": lambda kv, url: skv.open(url),
    "follow": lambda kv, url: skv.open(url, follow=True),
    "open scratch": lambda kv, url: skv.open("save", scratch=url),
    "tls_ca": lambda kv, url: skv.connect("127.0.0.1:1", tls_ca=url, timeout=0.1),
    "save": lambda kv, url: kv.save("emb", url),
    "save_all": lambda kv, url: kv.save_all(url),
    "save_all in the background": lambda kv, url: kv.save_all(url, wait=False).result(),
    "load": lambda kv, url: kv.load("emb", url),
    "load_all": lambda kv, url: kv.load_all(url),
    "dump": lambda kv, url: kv["emb"].dump(url, format="csv"),
    "dump scratch": lambda kv, url: kv["emb"].dump("emb.npy", scratch=url),
    "dump Parquet": lambda kv, url: kv["emb"].dump(url, format="parquet"),
    "load_file": lambda kv, url: kv.load_file("emb", url),
    "load_file scratch": lambda kv, url: kv.load_file("emb", "emb.npy", scratch=url),
    "load Parquet": lambda kv, url: kv.load_file("emb", url, format="parquet"),
    "load Parquet scratch": lambda kv, url: kv.load_file("emb", "emb.parquet", scratch=url),
    "save_checkpoint": lambda kv, url: skt.save_checkpoint(kv, url, {}),
    "load_checkpoint": lambda kv, url: skt.load_checkpoint(kv, url),
    "check_save": lambda kv, url: skt.check_save(torch.nn.Linear(1, 1), url),
    "fleet dir": lambda kv, url: fleet.init_server(url),
    "fleet save_root": lambda kv, url: fleet.init_server(save_root=url),
    "fleet init_model": lambda kv, url: fleet.init_model(url),
    "fleet save_model": lambda kv, url: fleet.save_model(url),
    "Ray dir": lambda kv, url: sparsekv.ray.start(dir=url),
    "Ray save_root": lambda kv, url: sparsekv.ray.start(save_root=url),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_url_is_an_error_and_creates_nothing(call, kv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ray.init", lambda: pytest.fail("Ray was started"))
    kv.create_sparse("emb", 1).assign([1], [[2]])
    for url in "gs://bucket/x", Path("gs://bucket/x"), b"hdfs://bucket/x":
        with pytest.raises(skv.ArgumentError, match="is a URL"):
            CALLS[call](kv, url)
    assert os.listdir() == []


def test_a_local_name_may_have_a_colon(kv, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kv.create_sparse("emb", 1).assign([1], [[2]])
    for path in "at 12:30/save", "./gs:/bucket":
        kv.save_all(path)
        kv.load_all(path)
        kv["emb"].dump(file := f"{path}/emb.parquet")
        assert len(kv.load_file("copy", file)) == 1
