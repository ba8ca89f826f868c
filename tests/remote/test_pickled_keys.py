"""A pickle may end up in a checkpoint that others get, so it holds no key."""

import copy
import io
import pickle

import pytest
import torch

from support import shards
from support.helpers import firsts, for_a_child, take
from support.object_server import KEY, SECRET, TOKEN
from tokenfeed import Blend, Corpus, Loader, ShardError


@pytest.fixture
def path(tmp_path):
    return shards.llmc(tmp_path / "a.bin", range(99))


def loader_of(corpus):
    next(loader := Loader(Blend({"a": (corpus, 1)}), seq_len=1, batch_size=1))
    return loader


def test_no_secret_is_saved(server, path):
    proxy = {"proxy_url": "http://me:proxy-password@127.0.0.1:9", "proxy_excludes": "127.0.0.1"}
    more = {"session_token": "of-a-session", "client_options": proxy}
    signed = server.url(path, "http").replace("//", "//me:url-password@") + "?signature=signed-1"
    for corpus in server.corpus(path, "s3", more), server.corpus(path, "hf"), Corpus(signed):
        loader = loader_of(corpus)
        torch.save([corpus, loader, loader.as_dataloader()], saved := io.BytesIO())
        for secret in (KEY, SECRET, TOKEN, "password", "of-a-session", "signed-1"):
            assert secret.encode() not in saved.getvalue()


def test_it_loads_without_keys_and_takes_them_from_the_environment(server, path, monkeypatch):
    saved = pickle.dumps({"weights": 7, "loader": loader_of(server.corpus(path, "hf"))})
    server.requests.clear()
    checkpoint = pickle.loads(pickle.dumps(pickle.loads(saved)))
    assert (checkpoint["weights"], server.requests) == (7, [])
    with pytest.raises(ShardError, match=r"permission is denied.*pickle, which holds no keys"):
        next(checkpoint["loader"])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert firsts(take(checkpoint["loader"], 2)) == [1, 2]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_it_keeps_the_endpoint(server, path, scheme):
    assert firsts([next(pickle.loads(pickle.dumps(loader_of(server.corpus(path, scheme)))))]) == [1]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, for_a_child])
def test_copies_and_children_keep_the_keys(server, path, duplicate):
    assert firsts([next(duplicate(loader_of(server.corpus(path, "hf"))))]) == [1]
