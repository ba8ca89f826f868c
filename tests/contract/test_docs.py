"""Runs the examples of each page, in order, on made-up files."""

import inspect
import itertools
import math
import re
import shlex
import sys
import types
from contextlib import nullcontext

import pytest
import torch
import transformers

import tokenfeed
from support import shards
from support.helpers import cli, documents, rows_of, take, weights, written
from support.object_server import TOKEN
from support.shards import ROOT
from tokenfeed import Blend, Corpus, Loader
from tokenfeed._tools import synthetic

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TOKENS = synthetic.documents(30_000, mean_length=60, vocab_size=30)
CODE = shards.counting_documents([90, 2000, 300])


def examples_in(page):
    """Blocks of Python, and of tokenfeed's commands."""
    pattern = r"^```(?:python\n|sh\n(?=tokenfeed ))(.*?)^```"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, causal):
    assert (cu_seqlens_q.dtype, cu_seqlens_q.diff().max()) == (torch.int32, max_q)
    parts = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x[start:stop].transpose(0, 1) for x in (q, k, v)), is_causal=causal
        ).transpose(0, 1)
        for start, stop in itertools.pairwise(cu_seqlens_q.tolist())
    ]
    return torch.cat(parts)


def run_page(page, folder, monkeypatch):
    """Returns a function that gives the names as they were after the example with some text."""
    (data := folder / "data").mkdir()
    shards.llmc(data / "proteins_0.bin", TOKENS, "uint8")
    shards.llmc(data / "train_0.bin", [50256 if id == 2 else id for id in TOKENS.tolist()])
    shards.llmc(data / "crawl_0.bin", [*range(3, 30), 50256] * 300)
    shards.raw(data / "plain.bin", TOKENS)
    shards.megatron(data / "code_document", CODE)
    (folder / "raw").mkdir()
    (folder / "raw" / "sft.jsonl").write_text('{"prompt": "1 + 1 = ", "completion": "2"}\n' * 9)
    monkeypatch.chdir(folder)
    flash_attn = types.SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)

    # Folding the ids keeps the logits small.
    torch.manual_seed(0)
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, **sizes))

    def model(input_ids, labels, **rest):
        return llama(input_ids % 64, labels=labels.fmod(64).where(labels >= 0, -100), **rest)

    names = dict(zip("qkv", torch.randn(3, 4, 2, 256, 16), strict=True), model=model, device="cpu")
    names["network"] = lambda ids: torch.zeros(1, 1, 50257).expand(*ids.shape, -1)
    names["token_losses"] = lambda batch: (batch["input_ids"] == 50256) * torch.arange(128.0)
    names["llama"] = llama
    names["tokenizer"] = transformers.ByT5Tokenizer()
    names["train_step"] = lambda *tensors: names["steps"].append(tensors)
    snapshots = {}
    for example in examples_in(page):
        names["steps"] = []
        if example.startswith("tokenfeed "):
            commands = (shlex.split(line, comments=True)[1:] for line in example.splitlines())
            names["printed"] = "".join(cli(*command) for command in commands)
        else:
            warns = pytest.warns(UserWarning, match="passed over")
            with monkeypatch.context() as patch, warns if "# Warns" in example else nullcontext():
                if "flash_attn" in example:
                    patch.setitem(sys.modules, "flash_attn", flash_attn)
                exec(compile(example, str(page), "exec"), names)
        snapshots[example] = types.SimpleNamespace(**names)

    def after(text):
        [found] = (snapshot for example, snapshot in snapshots.items() if text in example)
        return found

    return after


def is_untrained(loss):
    """Whether it is the loss of an even guess among the tiny model's ids."""
    return loss.item() == pytest.approx(math.log(384), abs=0.1)


def check_readme(after):
    end = after("for batch in loader")
    assert (end.loader.epoch, end.loader.stats()["tokens"]) == (1, len(TOKENS))
    assert is_untrained(end.loss)


def check_attention(after):
    assert is_untrained(after('fields="transformers"').loss)
    assert is_untrained(after('packing="single"').loss)
    end = after("flash_attn")
    after_eos = (end.batch["input_ids"].flatten() == 50256).nonzero().flatten() + 1
    assert len(after_eos) > 4  # So some row has several documents.
    assert set(after_eos.tolist()) <= set(end.ends.tolist())
    flexed = end.attended.transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(end.attended_flat, flexed, atol=1e-4, rtol=0)


def check_guide(after):
    start = after("web.split")
    assert (start.web.num_documents, documents(start.code)) == ((TOKENS == 2).sum(), CODE)
    assert start.train.num_tokens == pytest.approx(0.98 * len(TOKENS), rel=0.01)

    training = after("train_step")
    assert len(training.steps) == 2 * math.ceil(start.train.num_tokens / (4 * 1024))
    assert after("cross_entropy").loss.item() == pytest.approx(math.log(50257))

    resuming = after("unconsumed")
    unbroken = rows_of([next(resuming.Loader(start.train, batch_size=14, **resuming.options))])
    resuming.resumed.load_state_dict(resuming.state)
    assert rows_of([resuming.batch, next(resuming.resumed)]) == unbroken[8:]

    assert after('"cuts"').tally["rows"] == math.ceil(start.train.num_tokens / 1024)
    assert after("long =").long.epoch == 1  # So small a source has only one round.

    check_changes(after)

    masked = after("MaskedLM").batch
    selected = masked["labels"] != -100
    assert selected.sum() / masked["attention_mask"].sum() == pytest.approx(0.15, abs=0.04)
    assert (masked["input_ids"][selected] == 32).float().mean() == pytest.approx(0.8, abs=0.1)


def check_changes(after):
    assert after("held_out").code_rows == math.ceil(sum(map(len, CODE)) / 128)

    spike, cleaned = after("batch_at"), after("without").loader
    before, now = spike.replay.batch_at(0), cleaned.batch_at(0)["input_ids"]
    is_gone = before["input_ids"] != now
    assert is_gone.flatten()[spike.token_losses(before).argmax()]
    gone, whole = before["input_ids"][is_gone].tolist(), spike.train.document(spike.suspect)
    assert sorted(gone) == sorted(id for id in whole if id)

    added = after("web_left")
    (loader := added.Loader(added.Blend(added.sources), **added.options)).load_state_dict(
        added.state
    )
    end = next(step for step in range(2, 99) if loader.progress(step)["web"]["epochs"] >= 1)
    assert loader.progress(end)["crawl"]["rows"] == pytest.approx(
        added.crawl.num_tokens / 128,
        abs=5,  # A step has about five of its rows.
    )

    annealed = after("same_script")
    now, later = annealed.same_script.progress(), annealed.same_script.progress(1000)
    web, code = (later[name]["rows"] - now[name]["rows"] for name in ("web", "code"))
    assert code / web == pytest.approx(4, rel=0.01)


def check_long_context(after):
    packed = after("PackedSeqParams").packed
    rounding = packed["cu_seqlens_q_padded"].diff() - packed["cu_seqlens_q"].diff()
    assert 0 < rounding.max() < 4
    assert packed["cu_seqlens_kv_padded"][-1] == 1024
    end = after("balance=")
    assert sum((ids != 0).sum() for ids, _ in end.steps) == (TOKENS != 0).sum()


def check_migrating(after):
    tokens = TOKENS.tolist()
    esm = after("compat.esm")
    assert esm.loader.next_batch().tolist() == tokens + [1] * (65536 - len(tokens))
    assert esm.row.tolist() == (tokens * 3)[:65536]
    row = after("On this rank").row
    assert (row.dtype, sorted(row[row != 1].tolist())) == (torch.int32, sorted(tokens))

    steps = after("compat.gigagpt").steps
    assert len(steps) == len(tokens) // (8 * 128)
    assert all(torch.equal(inputs[:, 1:], labels[:, :-1]) for inputs, labels in steps)

    megatron = after("compat.megatron")
    assert (megatron.batch["tokens"].shape, megatron.test) == ((4, 128), None)
    assert (len(megatron.train), len(megatron.validation)) == ((1000 - 64) // 4, 40 // 4)

    chat = after("compat.higgsfield")
    [(_, labels)] = chat.steps
    assert chat.tokenizer.decode(labels[labels >= 0], skip_special_tokens=True) == "Hello"
    assert after("compat.allamo").batch["input_ids"][0].tolist() == tokens[:128]
    assert (
        next(after("set_batch_size").loader)["input_ids"].flatten().tolist()
        == (tokens[8 * 128 : 17 * 128])
    )


def check_preparing(after):
    assert "no damage" in after("tokenfeed verify").printed
    labels = after('Corpus("sft")').batch["labels"]
    assert labels[labels >= 0].tolist() == [*b"2\xff"] * 9
    assert (Corpus("code").shards[0].format, documents(Corpus("code"))) == ("llmc", CODE)
    assert weights(Corpus("mine")) == [[1, 1], [0, 0.5, 1]]
    assert "1 indexed" in after("tokenfeed index").printed


def check_trainers(after):
    end = after("TrainerMixin")
    assert (end.trainer.state.global_step, end.loader.step) == (2, 2)
    assert end.loader.stats()["batches"] == 3  # Two, and then only the second again.
    end = after("DPOMixin")
    assert end.loader.stats()["tokens"] == end.pairs.num_tokens
    assert end.trainer.state.log_history[-1]["train_loss"] == pytest.approx(math.log(2), abs=0.01)


def check_object_storage(after):
    for end in (after("s3://"), after("hf://")):
        local = end.Loader(
            Corpus("data/train_0.bin", eos_id=50256),
            **dict(seq_len=2048, batch_size=8, packing="dense", shuffle="blocks"),
        )
        assert rows_of([end.batch]) == rows_of([next(local)])


CHECKS = {
    "README.md": check_readme,
    "attention.md": check_attention,
    "guide.md": check_guide,
    "long-context.md": check_long_context,
    "migrating.md": check_migrating,
    "object-storage.md": check_object_storage,
    "preparing.md": check_preparing,
    "trainers.md": check_trainers,
}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples_in(p) or p.name in CHECKS], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch, server):
    if page.name == "object-storage.md":
        monkeypatch.setenv("AWS_ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    CHECKS[page.name](run_page(page, tmp_path, monkeypatch))


@pytest.mark.parametrize("balance", [None, 2])
def test_the_recipe_for_a_spike_names_the_real_document_on_any_rank(tmp_path, balance):
    [recipe] = (e for e in examples_in(ROOT / "docs" / "guide.md") if "def hardest_token" in e)
    documents = shards.counting_documents([3, 9, 5, 4, 7, 2] * 40)
    sources = {
        name: (written(tmp_path / name, *part), 1)
        for name, part in [("a", documents[:120]), ("b", documents[120:])]
    }
    options = dict(seq_len=16, batch_size=2, packing="dense", shuffle="blocks", balance=balance)
    ranks = [Loader(Blend(sources), rank=rank, world_size=4, **options) for rank in range(4)]
    saver = types.SimpleNamespace(state_dict=ranks[0].state_dict().copy, world_size=4)
    for loader in ranks:
        culprit = next(id for id in take(loader, 4)[3]["input_ids"][1].flip(0).tolist() if id != 2)
        names = dict(loader=saver, sources=sources, options=options, Loader=Loader, Blend=Blend)
        names["token_losses"] = lambda batch, id=culprit: (batch["input_ids"] == id).float()
        exec(recipe.replace("state_dict(), 0,", "state_dict(), 3,"), names)
        assert culprit in names["corpus"].document(names["suspect"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        titles = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not heading or heading in [
            re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles
        ]


@pytest.mark.parametrize("name", tokenfeed.__all__)
def test_the_reference_has_every_public_name(name):
    reference = (ROOT / "docs" / "reference.md").read_text()
    public = getattr(tokenfeed, name)
    words = [name, *(member for member in vars(public) if not member.startswith("_"))]
    if name in ("ContextParallel", "Corpus", "Loader", "MaskedLM", "Writer"):
        words += inspect.signature(public).parameters
    assert [word for word in words if not re.search(rf"[`( ]{word}[`(,=)]", reference)] == []
