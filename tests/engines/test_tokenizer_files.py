"""A tokenizer.json, a tokenizers.Tokenizer or a tiktoken.Encoding as the tokenizer.

`make test` runs this folder under tokenizers 0.2x and 1.x, so it must not import transformers.
"""

import json
import os
import types

import numpy as np
import pytest
import tokenizers

from support.helpers import cli, documents, in_child, rows, run_python, weights
from support.tokenizer_files import (
    END,
    HAN,
    IS_VERSION_1,
    PROSE,
    RULES,
    START,
    encoding,
    library_ids,
    saved,
)
from tokenfeed import ConfigError, Corpus, ShardError, prepare
from tokenfeed._tools.prepare.fast import Fast
from tokenfeed._tools.tokenizers import Coverage, hugging_face, load

TEXTS = [PROSE[:700], "a", f" é {HAN}\n\n  123 😀 "]
END_ID = len(RULES["gpt2"]["model"]["vocab"])
FULL_WIDTH_EOS = "\uff1c/s\uff1e"


@pytest.fixture
def made(tmp_path_factory):
    def make(records, tokenizer, **options):
        if isinstance(tokenizer, str) and tokenizer in RULES:
            tokenizer = saved(tmp_path_factory.mktemp("file"), tokenizer)
        records = [{"text": each} if isinstance(each, str) else each for each in records]
        make.out = tmp_path_factory.mktemp("out")
        return prepare(records, make.out, tokenizer=tokenizer, workers=1, **options)

    return make


def manifest_in(folder):
    return json.loads((folder / "tokenfeed.json").read_text())


@pytest.mark.parametrize("kind", RULES)
def test_a_file_gives_the_librarys_ids_and_never_truncates_or_pads(made, tmp_path, kind):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    path = saved(tmp_path, kind, truncation=truncation, padding=padding)
    eos = None if kind in ("t5", "bert") else "</s>" if kind == "llama" else END
    expected = library_ids(kind, [text + (eos or "") for text in TEXTS])
    assert documents(made(TEXTS, path, eos_token=eos)) == expected


@pytest.mark.parametrize("kind", RULES)
def test_the_vocabulary_is_that_of_the_file(tmp_path, kind):
    known = RULES[kind]["model"]["vocab"]
    ids = known if isinstance(known, dict) else {text: id for id, (text, _) in enumerate(known)}
    tokenizer = load(saved(tmp_path, kind))
    assert tokenizer.ids == ids | {t["content"]: t["id"] for t in RULES[kind]["added_tokens"]}
    assert tokenizer.vocab_size == len(tokenizer.ids)
    assert tokenizer.engine == f"tokenizers {tokenizers.__version__[0]}.x"


def test_an_object_is_left_as_it_is(made):
    native = tokenizers.Tokenizer.from_str(json.dumps(RULES["bert"]))
    before = native.to_str()
    assert documents(made(TEXTS, native)) == library_ids("bert", TEXTS)
    assert native.to_str() == before


def test_tiktoken_gives_its_own_ids_and_the_record_of_the_same_vocabulary(made, tmp_path):
    tiny, texts = encoding(), [*TEXTS, f"a{END}b"]
    assert documents(made(texts, tiny, split_special=True)) == [
        [*tiny.encode_ordinary(text), END_ID] for text in texts
    ]
    ours, theirs = manifest_in(made.out)["tokenizer"], load(saved(tmp_path, "gpt2")).describe()
    assert all(ours[key] == theirs[key] for key in ("fingerprint", "size", "checksums"))
    assert documents(made([f"a{END}b"], tiny, split_special=False)) == [[64, END_ID, 65, END_ID]]


@pytest.mark.parametrize("scheme", ["http", "s3", "hf"])
def test_a_file_may_be_at_a_url_whose_key_is_not_recorded(made, server, tmp_path, scheme):
    url = server.url(saved(tmp_path, "bert"), scheme)
    signed = url + "?sig=hidden" * (scheme == "http")
    corpus = made(TEXTS, signed, storage_options=server.options(scheme))
    assert documents(corpus) == library_ids("bert", TEXTS)
    assert manifest_in(made.out)["tokenizer"]["name"] == url
    assert not any(b"hidden" in path.read_bytes() for path in made.out.iterdir())
    with pytest.raises(ConfigError, match=r"can't be loaded: .*other\.json") as caught:
        made(
            TEXTS, signed.replace("/tokenizer.", "/other."), storage_options=server.options(scheme)
        )
    assert "hidden" not in str(caught.value)


def test_inspect_decodes_with_a_file_or_a_url(made, server, tmp_path):
    made(["Hello there"], "gpt2", eos_token=END)
    for named in ([], ["--tokenizer", server.url(saved(tmp_path, "gpt2"), "http")]):
        assert f"Hello there{END}" in cli("inspect", made.out, "--show", 1, *named)


def test_a_file_needs_no_transformers(tmp_path):
    code = """
        import sys
        from tokenfeed._tools.tokenizers import load
        assert load(sys.argv[1]).encode("a").tolist() == [64]
        assert "transformers" not in sys.modules
    """
    run_python(code, saved(tmp_path, "gpt2"))


@in_child
def test_a_forked_worker_starts_no_threads(tmp_path):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # As `prepare` does, for version 0.2x.
    tokenizer = load(saved(tmp_path, "gpt2"))
    before = os.listdir("/proc/self/task"), IS_VERSION_1 and tokenizers.get_max_threads()
    assert len(tokenizer.encode_all([PROSE] * 40)[1]) == 40
    assert (os.listdir("/proc/self/task"), IS_VERSION_1 and tokenizers.get_max_threads()) == before


@pytest.mark.parametrize("kind", ["gpt2", "smollm2", "prefix space", "t5"])
def test_a_spelled_special_token_stays_text(made, tmp_path, kind):
    eos, tokenizer = "</s>" if kind == "t5" else END, load(saved(tmp_path, kind))
    [ids] = documents(made([f"one {eos} two"], kind, eos_token=eos))
    assert ids.index(tokenizer.ids[eos]) == len(ids) - 1
    assert tokenizer.decode(np.array(ids)).strip() == f"one {eos} two{eos}"
    [ids] = documents(made([f"one {eos} two"], kind, eos_token=eos, split_special=False))
    assert [ids] == library_ids(kind, [f"one {eos} two" + eos * (kind != "t5")])


@pytest.mark.parametrize("kind", [*RULES, "tiktoken", "bytes"])
def test_many_texts_at_once_get_the_ids_of_each(tmp_path, kind):
    tokenizer = load(
        saved(tmp_path, kind) if kind in RULES else {"tiktoken": encoding()}.get(kind, kind)
    )
    texts = [*TEXTS, "", f"a {FULL_WIDTH_EOS} b", "a < b", ""]
    ids, lengths = tokenizer.encode_all(texts)
    each = [tokenizer.encode(text).tolist() for text in texts]
    assert (ids.tolist(), lengths.tolist()) == (sum(each, []), list(map(len, each)))  # noqa: RUF017
    assert not (set(tokenizer.specials.values()) - {tokenizer.unknown_id}) & set(ids.tolist())
    assert [len(part) for part in tokenizer.encode_all([])] == [0, 0]
    spelled = [f"a{text}b" for text in tokenizer.specials]
    assert tokenizer.spelling_specials(texts + spelled) == [7 + i for i in range(len(spelled))]


def test_a_spelled_unknown_token_hides_no_look_alike(tmp_path):
    assert 1 not in load(saved(tmp_path, "t5")).encode(f"<unk> {FULL_WIDTH_EOS}")


def test_text_that_would_be_dropped_is_refused(made, tmp_path):
    with pytest.raises(ShardError, match=r"no token for '\\x04'"):
        made(["a\4b"], "smollm2", eos_token=END)
    tokenizer = load(saved(tmp_path, "smollm2"))
    for encoder in (tokenizer, Fast(tokenizer, tokenizer.rules)):
        with pytest.raises(ValueError, match="no token for"):
            encoder.encode_all(["a", "a\4b"])
        with pytest.raises(ValueError, match="no token for"):
            list(tokenizer.encode_pieces([PROSE, "a\4b", PROSE], encoder.encode))
    removing = {"type": "Replace", "pattern": {"String": "q"}, "content": ""}
    with pytest.raises(ValueError, match="no token for 'q'"):
        Coverage(load(saved(tmp_path, "gpt2", normalizer=removing))).check_all(["a", "aqb"])


def test_fast_takes_a_file(made, tmp_path):
    expected = library_ids("gpt2", [text + END for text in TEXTS])
    assert documents(made(TEXTS, "gpt2", eos_token=END, fast=True)) == expected
    ids, lengths = Fast.of(load(saved(tmp_path, "gpt2"))).encode_all(TEXTS)
    assert [part.tolist() for part in np.split(ids, lengths.cumsum()[:-1])] == [
        each[:-1] for each in expected
    ]


@pytest.mark.parametrize("tokenizer", ["gpt2", encoding([START])], ids=["file", "tiktoken"])
def test_a_tokenizer_without_eos_needs_a_flag(made, tokenizer):
    with pytest.raises(ConfigError, match=r"--eos-token.*--bos-token.*include .*'<\|start\|>'"):
        made(TEXTS, tokenizer)
    with pytest.raises(ConfigError, match=r"--bos-token is '<\|bos\|>', which is not one token"):
        made(TEXTS, tokenizer, bos_token="<|bos|>")


@pytest.mark.parametrize("format", ["megatron", "llmc"])
@pytest.mark.parametrize(
    ("options", "head", "tail"),
    [
        ({"bos_token": END}, [END_ID], []),
        ({"bos_token": END, "eos_token": END}, [END_ID], [END_ID]),
        ({"bos_token": START}, [END_ID + 1], [END_ID]),
    ],
)
def test_a_bos_starts_each_document(made, format, options, head, tail):
    corpus = made(
        ["a", "bc", f"{options['bos_token']}d", f"e{END}"], encoding(), format=format, **options
    )
    expected = [[*head, *ids, *tail] for ids in ([64], [65, 66], [67], [68])]
    assert documents(corpus) == expected
    found = rows(corpus, seq_len=4, packing="single", pad_id=0)
    assert [[id for id in row if id] for row in found] == expected
    if format == "llmc" and not tail:  # As llm.c has it: the tokens alone, with no manifest.
        [shard] = made.out.glob("*.bin")
        (alone := made.out / "alone").mkdir()
        assert documents(Corpus(shard.rename(alone / "a.bin"), bos_id=END_ID)) == expected


def test_a_bos_takes_the_place_of_the_files_own(made):
    assert documents(made(TEXTS, "llama", bos_token="<s>")) == library_ids("llama", TEXTS)


def test_a_file_may_add_its_tokens_in_one_of_several_steps(made, tmp_path):
    plain = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = {"type": "Sequence", "processors": [plain, RULES["t5"]["post_processor"]]}
    path = saved(tmp_path, "t5", post_processor=steps)
    assert documents(made(TEXTS, path)) == library_ids("t5", TEXTS)


@pytest.mark.skipif(not IS_VERSION_1, reason="only version 1 writes the roles of tokens")
def test_a_file_may_name_its_eos(made):
    rules = json.loads(tokenizers.Tokenizer.from_str(json.dumps(RULES["gpt2"])).to_str())
    native = tokenizers.Tokenizer.from_str(
        json.dumps(rules | {"role_to_token": {"eos_token": END}})
    )
    assert documents(made(["a"], native)) == [[64, END_ID]]


@pytest.mark.parametrize("tokenizer", ["gpt2", encoding()], ids=["file", "tiktoken"])
def test_completions_are_served_and_chats_are_refused(made, tmp_path, tokenizer):
    pair = {"prompt": "q ", "completion": "the z"}
    corpus = made([pair], tokenizer, eos_token=END)
    assert documents(corpus) == library_ids("gpt2", [f"q the z{END}"])
    assert weights(corpus) == [[1, 1, 1, 1]]  # " the" spans the join.
    corpus = made([{"prompt": f"q{START}", "completion": "z"}], tokenizer, eos_token=END)
    assert weights(corpus) == [[0] * (len(documents(corpus)[0]) - 3) + [1, 1]]
    with pytest.raises(ConfigError, match=r"no EOS would end the answers.*--eos-token"):
        made([pair], tokenizer, bos_token=END)
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    with pytest.raises(ConfigError, match="has no chat template"):
        made([chat], tokenizer, eos_token=END)
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    with pytest.raises(ConfigError, match="--chat-template needs a Hugging Face tokenizer"):
        made([chat], tokenizer, chat_template=template)


def test_the_wrapper_of_transformers_runs_on_either_version():
    class Loaded(types.SimpleNamespace):
        """As much of a tokenizer of transformers as is needed, since that refuses version 1."""

        def __len__(self):
            return END_ID + 2

        def __call__(self, text, **options):
            return {"input_ids": [32], "special_tokens_mask": [0]}

    loaded = Loaded(
        backend_tokenizer=tokenizers.Tokenizer.from_str(json.dumps(RULES["gpt2"])),
        get_vocab=lambda: RULES["gpt2"]["model"]["vocab"] | {END: END_ID},
        added_tokens_decoder={},
        all_special_tokens=[END],
        special_tokens_map={},
        chat_template=None,
    )
    ids, loss = hugging_face.wrapped("tiny", loaded).encode_weighing(f"qz{END}", [(1, 2, 0.5)])
    assert (ids.tolist(), loss.tolist()) == ([80, 89, END_ID], [0, 0.5, 0])


@pytest.mark.skipif(not IS_VERSION_1, reason="transformers can be imported")
def test_a_name_beside_version_1_is_told_its_url(tmp_path):
    with pytest.raises(ConfigError, match=r"--tokenizer hf://org/tiny/tokenizer\.json"):
        load("org/tiny")
    with pytest.raises(ConfigError, match=r"--tokenizer hf://OWNER/gpt2/tokenizer\.json"):
        load("gpt2")
    with pytest.raises(ConfigError, match=rf"--tokenizer {tmp_path}/tokenizer\.json"):
        load(tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b'{"model": 1}', b'{"eos_token": "a"}', b'\xff"model"', b'{"model": {"vo']
)
def test_another_file_is_refused(tmp_path, content):
    (path := tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(
        ConfigError, match=r"tokenizer\.model' can't be loaded .* a tokenizer\.json"
    ):
        load(path)


def test_a_missing_file_and_another_object_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"none\.json: cannot be read"):
        load(tmp_path / "none.json")
    with pytest.raises(ConfigError, match=r"it is a dict.*tiktoken\.Encoding"):
        load({})


@pytest.mark.parametrize("url", ["hf://org/tiny", "hf://org/tiny@main/"])
def test_a_repository_is_told_its_file(made, server, url):
    with pytest.raises(ConfigError, match=rf"--tokenizer {url.rstrip('/')}/tokenizer\.json"):
        made(TEXTS, url, storage_options=server.options("hf"))


def test_inspect_asks_for_a_tokenizer_that_was_an_object(made, tmp_path):
    made(["Hello"], tokenizers.Tokenizer.from_file(str(saved(tmp_path, "bert"))))
    with pytest.warns(match="was an object in Python. Name its file with --tokenizer"):
        cli("inspect", made.out, "--show", 1)
