"""Runs the examples of each page on a topic, on made-up files, and checks what the pages list."""

import inspect
import itertools
import math
import re
import runpy
import sys
import types

import pytest
import torch
import transformers

import tokenfeed
from support import shards
from support.helpers import documents, rows_of, take, weights, written
from support.object_server import TOKEN
from support.pages import DOCS, JOBS, PAGES, examples_in, run_examples
from support.tiny_models import tiny_model
from tokenfeed import Blend, Corpus, Loader
from tokenfeed._settings.rules import RULES
from tokenfeed._tools import synthetic

TOKENS = synthetic.documents(30_000, mean_length=60, vocab_size=30)
CODE = shards.counting_documents([90, 2000, 300])


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, causal):
    assert (cu_seqlens_q.dtype, cu_seqlens_q.diff().max()) == (torch.int32, max_q)
    parts = [
        torch.nn.functional.scaled_dot_product_attention(
            *(x[start:stop].transpose(0, 1) for x in (q, k, v)), is_causal=causal
        ).transpose(0, 1)
        for start, stop in itertools.pairwise(cu_seqlens_q.tolist())
    ]
    return torch.cat(parts)


def write_files(folder):
    (data := folder / "data").mkdir()
    shards.llmc(data / "proteins_0.bin", TOKENS, "uint8")
    shards.llmc(data / "train_0.bin", [50256 if id == 2 else id for id in TOKENS.tolist()])
    shards.llmc(data / "crawl_0.bin", [*range(3, 30), 50256] * 300)
    shards.raw(data / "plain.bin", TOKENS)
    shards.megatron(data / "code_document", CODE)
    (folder / "raw").mkdir()
    (folder / "raw" / "sft.jsonl").write_text('{"prompt": "1 + 1 = ", "completion": "2"}\n' * 9)


def readers_names():
    """What the examples take to be the reader's own. `steps` has what `train_step` was given."""
    torch.manual_seed(0)
    names = dict(zip("qkv", torch.randn(3, 4, 2, 256, 16), strict=True), device="cpu", steps=[])
    names["network"] = lambda ids: torch.zeros(1, 1, 50257).expand(*ids.shape, -1)
    names["token_losses"] = lambda batch: (batch["input_ids"] == 50256) * torch.arange(128.0)
    names["model"] = tiny_model("Llama")
    names["tokenizer"] = transformers.ByT5Tokenizer()
    names["train_step"] = lambda *tensors: names["steps"].append(tensors)
    return names


def check_many_gpus(after):
    assert after("cross_entropy").loss.item() == pytest.approx(math.log(50257))
    assert sum((ids != 0).sum() for ids, _ in after("balance=").steps) == (TOKENS != 0).sum()


def check_resuming(after):
    loader = after("crawl_").loader
    now, later = loader.progress(), loader.progress(loader.step + 200)
    rows = {name: later[name]["rows"] - now[name]["rows"] for name in now}
    assert rows == pytest.approx({"web": 700, "code": 2800, "crawl": 500}, abs=2)

    spike, cleaned = after("batch_at"), after("without").loader
    before, now = spike.replay.batch_at(spike.spike), cleaned.batch_at(spike.spike)["input_ids"]
    is_gone = before["input_ids"] != now
    assert is_gone.flatten()[spike.token_losses(before).argmax()]
    gone, whole = before["input_ids"][is_gone].tolist(), spike.corpus.document(spike.suspect)
    assert sorted(gone) == sorted(id for id in whole if id)
    assert next(after("longer =").longer)["input_ids"].shape == (10, 512)


def check_migrating(after):
    tokens = TOKENS.tolist()
    esm = after("compat.esm")
    assert esm.loader.next_batch().tolist() == tokens + [1] * (65536 - len(tokens))
    assert esm.row.tolist() == (tokens * 3)[:65536]

    *steps, (_, answer) = after("compat.higgsfield").steps
    assert len(steps) == len(tokens) // (8 * 128)
    assert all(torch.equal(inputs[:, 1:], labels[:, :-1]) for inputs, labels in steps)

    megatron = after("compat.megatron")
    assert (megatron.batch["tokens"].shape, megatron.test) == ((4, 128), None)
    assert (len(megatron.train), len(megatron.validation)) == ((1000 - 64) // 4, 40 // 4)

    tokenizer = after("compat.higgsfield").tokenizer
    assert tokenizer.decode(answer[answer >= 0], skip_special_tokens=True) == "Hello"
    assert after("compat.allamo").batch["input_ids"][0].tolist() == tokens[:128]


def check_preparing(after):
    printed = after("tokenfeed verify").printed
    [summary] = re.findall(
        r"```text\n(shape.*?)```", (DOCS / "preparing.md").read_text(), re.DOTALL
    )
    assert summary in printed
    assert "no damage" in printed
    assert (Corpus("code").shards[0].format, documents(Corpus("code"))) == ("llmc", CODE)
    assert weights(Corpus("mine")) == [[1, 1], [0, 0.5, 1]]


def check_storage(after):
    start = after("dtype=")
    assert (start.web.num_documents, documents(start.code)) == ((TOKENS == 2).sum(), CODE)
    assert "1 indexed" in after("tokenfeed index").printed
    local = Loader(start.web, seq_len=2048, batch_size=8, packing="dense", shuffle="blocks")
    assert rows_of([after("s3://").batch]) == rows_of([after("hf://").batch])
    assert rows_of([after("s3://").batch]) == rows_of([next(local)])


def check_trainers(after):
    end = after("flash_attn")
    after_eos = (end.batch["input_ids"].flatten() == 50256).nonzero().flatten() + 1
    assert len(after_eos) > 4  # So some row has several documents.
    assert set(after_eos.tolist()) <= set(end.ends.tolist())
    flexed = end.attended.transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(end.attended_flat, flexed, atol=1e-4, rtol=0)


CHECKS = {
    "many-gpus.md": check_many_gpus,
    "migrating.md": check_migrating,
    "preparing.md": check_preparing,
    "resuming.md": check_resuming,
    "storage.md": check_storage,
    "trainers.md": check_trainers,
}


def test_every_page_with_examples_is_run():
    assert sorted(page.name for page in PAGES if examples_in(page)) == sorted([*JOBS, *CHECKS])


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", CHECKS)
def test_the_examples_run(name, tmp_path, monkeypatch, server):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AWS_ENDPOINT", server.endpoint)
    monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    names = readers_names()  # First, as transformers looks for flash_attn when it makes a model.
    flash_attn = types.SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    CHECKS[name](run_examples(examples_in(DOCS / name), **names))


def test_the_pictures_are_up_to_date():
    pictures = runpy.run_path(str(DOCS / "draw.py"))["pictures"]()
    assert pictures == {name: (DOCS / name).read_text() for name in ("packings.svg", "ranks.svg")}


@pytest.mark.parametrize("balance", [None, 2])
def test_the_recipe_for_a_spike_names_the_real_document_on_any_rank(tmp_path, balance):
    [recipe] = (e for e in examples_in(DOCS / "resuming.md") if "def hardest_token" in e)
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
        exec(recipe, names)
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
    reference = (DOCS / "reference.md").read_text()
    public = getattr(tokenfeed, name)
    words = [name, *(member for member in vars(public) if not member.startswith("_"))]
    if not name.endswith("Error"):
        words += inspect.signature(public).parameters
    assert [word for word in words if not re.search(rf"[`( ]{word}[`(,=)]", reference)] == []


def test_the_reference_has_each_rule_and_no_other():
    """A row of its table starts with one argument, and names those that it has a rule with."""
    section = (DOCS / "reference.md").read_text().split("### What can't go together")[1]
    rules = [set(rule.arguments.split()) for rule in RULES]
    arguments = set(inspect.signature(Loader).parameters)
    listed = []
    for row in re.findall(r"^\| (.*`.*) \|$", section.split("\n#")[0], re.MULTILINE):
        firsts, others = (arguments & set(re.findall(r"`(\w+)", cell)) for cell in row.split("|"))
        listed += [(first, {first, *others}) for first in firsts]
    for rule in rules:
        assert any(first in rule and rule <= named for first, named in listed), rule
    for first, named in listed:
        assert named <= set().union(*(rule for rule in rules if first in rule)), first
