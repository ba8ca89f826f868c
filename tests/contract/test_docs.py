"""Runs the examples of each page, in order, on made-up files."""

import inspect
import itertools
import re
import shlex
import sys
import types

import pytest
import torch
import transformers

import tokenfeed
from support import shards
from support.helpers import cli
from support.shards import ROOT
from tokenfeed._tools import synthetic

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    (data := folder / "data").mkdir()
    tokens = synthetic.documents(30_000, mean_length=60, vocab_size=30)
    shards.llmc(data / "proteins_0.bin", tokens, "uint8")
    shards.llmc(data / "train_0.bin", [50256 if id == 2 else id for id in tokens.tolist()])
    shards.raw(data / "plain.bin", tokens)
    shards.megatron(data / "code_document", shards.counting_documents([90, 2000, 300]))
    (folder / "raw").mkdir()
    (folder / "raw" / "sft.jsonl").write_text('{"prompt": "1 + 1 = ", "completion": "2"}\n' * 9)
    monkeypatch.chdir(folder)
    flash_attn = types.SimpleNamespace(flash_attn_varlen_func=flash_attn_varlen_func)

    # Folding the ids keeps the logits small.
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))

    def model(input_ids, labels, **rest):
        return llama(input_ids % 64, labels=labels.fmod(64).where(labels >= 0, -100), **rest)

    names = dict(zip("qkv", torch.randn(3, 4, 2, 256, 16), strict=True), model=model, device="cpu")
    names["network"] = lambda ids: torch.zeros(1, 1, 50257).expand(*ids.shape, -1)
    names["llama"] = llama
    names["tokenizer"] = transformers.ByT5Tokenizer()
    names["train_step"] = lambda inputs, targets: None
    for example in examples_in(page):
        if example.startswith("tokenfeed "):
            for line in example.splitlines():
                cli(*shlex.split(line, comments=True)[1:])
            continue
        with monkeypatch.context() as patch:
            if "flash_attn" in example:
                patch.setitem(sys.modules, "flash_attn", flash_attn)
            exec(compile(example, str(page), "exec"), names)
    return names


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("page", [p for p in PAGES if examples_in(p)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    names = run_page(page, tmp_path, monkeypatch)
    assert names["loader"].stats()["batches"] > 0 or names["loss"].isfinite()
    if page.name == "attention.md":
        flexed = names["attended"].transpose(1, 2).flatten(0, 1)
        torch.testing.assert_close(names["attended_flat"], flexed, atol=1e-4, rtol=0)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        assert not heading or f"# {heading.replace('-', ' ')}\n" in text.lower().replace("'", "")


@pytest.mark.parametrize("name", tokenfeed.__all__)
def test_the_reference_has_every_public_name(name):
    reference = (ROOT / "docs" / "reference.md").read_text()
    public = getattr(tokenfeed, name)
    words = [name, *(member for member in vars(public) if not member.startswith("_"))]
    if name in ("Corpus", "Loader", "MaskedLM", "Writer"):
        words += inspect.signature(public).parameters
    assert [word for word in words if not re.search(rf"[`( ]{word}[`(,=)]", reference)] == []
