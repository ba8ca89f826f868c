"""FASTA files, alignments, protein tokenizers, and the ids of documents."""

import pickle

import pytest
import tokenizers
import transformers

from support.helpers import cli, documents, written
from tokenfeed import Corpus, ShardError, prepare
from tokenfeed._tools.tokenizers import load

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
ALIGNMENT = (
    "#8\t1\n>ss_pred\nCCHHHHEE\n>ss_conf\n98765432\n>top\nMSDN\nEAKV\n\0>hit x\n-SDwwNE.A--\n"
)


@pytest.fixture
def made(tmp_path_factory):
    def make(content, name="a.fasta", tokenizer="esm2", **options):
        (path := tmp_path_factory.mktemp("in") / name).write_text(content)
        return prepare(path, path.with_name("out"), tokenizer=tokenizer, workers=1, **options)

    return make


def sequences(corpus):
    return [load("esm2").decode(corpus.document(i)[1:-1]) for i in range(corpus.num_documents)]


def ids(corpus):
    return [corpus.document_id(i) for i in range(corpus.num_documents)]


def spaced_tokenizer(letters):
    """Like ProtBERT's, it takes whatever stands between spaces for one token."""
    vocabulary = {token: id for id, token in enumerate(["[UNK]", "[SEP]", *letters])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", eos_token="[SEP]"
    )


@pytest.mark.parametrize("name", ["a.a3m", "a"])
def test_alignments(made, name):
    assert sequences(made(ALIGNMENT, name, gaps="remove")) == ["MSDNEAKV", "SDWWNEA"]
    assert sequences(made(ALIGNMENT, name, gaps="keep")) == ["MSDNEAKV", "-SDNEA--"]
    assert ids(made(ALIGNMENT, name, gaps="keep")) == ["top", "hit"]
    with pytest.raises(ShardError, match=r"line 9: .*has gaps.*--gaps remove.*columns\.$"):
        made(ALIGNMENT, name, skip_bad=True)


@pytest.mark.parametrize(
    ("letters", "expected"), [(AMINO_ACIDS, "MKVDP"), (AMINO_ACIDS + AMINO_ACIDS.lower(), "MKVdp")]
)
def test_a_tokenizer_that_wants_spaces_gets_them_and_its_own_case(made, letters, expected):
    tokenizer = spaced_tokenizer(letters)
    tokens = [tokenizer.convert_tokens_to_ids([*expected, "[SEP]"])]
    assert documents(made(">a\nMKV\ndp*\n", tokenizer=tokenizer)) == tokens
    assert documents(made("seq,n\nMKVdp,1\n", "a.csv", tokenizer, text_key="seq")) == tokens


@pytest.mark.parametrize("kind", ["spaced", "esm2", "progen", "transformers"])
def test_a_cell_gives_the_tokens_of_the_same_protein_in_fasta(made, tmp_path, kind):
    (tmp_path / "vocab.txt").write_text("\n".join(load("esm2").ids))
    tokenizer = {
        "spaced": lambda: spaced_tokenizer(AMINO_ACIDS),
        "esm2": lambda: "esm2",
        "progen": progen,
        "transformers": lambda: transformers.EsmTokenizer(str(tmp_path / "vocab.txt")),
    }[kind]()
    expected = documents(made(">a\nMKVDP\n", tokenizer=tokenizer))
    table = 'seq,n\nMKV DP,1\n M K V D P ,2\n"MKV\nDP*",3\nmkvdp,4\n'
    assert documents(made(table, "a.csv", tokenizer, text_key="seq")) == expected * 4


def progen():
    """Like ProGen2's: BPE without an unknown token, and with 1 and 2 for the two ends."""
    vocabulary = {token: id for id, token in enumerate(["<|eos|>", *"12", *AMINO_ACIDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eos|>")


@pytest.mark.parametrize(("name", "form"), [("a.fasta", ">a\n{}\n"), ("a.csv", "text\n{}\n")])
def test_the_vocabulary_says_what_a_sequence_may_hold(made, name, form):
    assert documents(made(form.format("1AC2"), name, progen())) == [[1, 3, 4, 2, 0]]
    for sequence, cause in [("ACJD", "no token for 'J'"), ("AC3D", "'3', which is not a residue")]:
        with pytest.raises(ShardError, match=f"line .: .*{cause}"):
            made(form.format(sequence), name, progen())
    tokenizer = spaced_tokenizer([*AMINO_ACIDS, "<fold>"])
    expected = tokenizer.convert_tokens_to_ids(["<fold>", "M", "K", "[SEP]"])
    assert documents(made(form.format("<fold> MK"), name, tokenizer)) == [expected]


def test_many_unknown_tokens_are_an_error(made):
    with pytest.raises(ShardError, match=r"a\.txt: 60% of the tokens .* unknown.*--allow unknown"):
        made("B O Z M\n", "a.txt", spaced_tokenizer(AMINO_ACIDS))
    assert (
        made("B O Z M\n", "a.txt", spaced_tokenizer(AMINO_ACIDS), allow="unknown").num_tokens == 5
    )


def test_dna_is_not_taken_for_protein(made):
    for content in (">a\nGATTACA\n>b\nccgguuaa\n", f">a\nMSDNE\n>b\n{'GATTACAN' * 5}R\n"):
        with pytest.raises(ShardError, match=r"looks like DNA.*--allow dna"):
            made(content)
        assert made(content, allow="dna").num_documents == 2
        assert made(content, tokenizer="bytes").num_documents == 2
    assert sequences(made(">a\nGATTACA\n>b\nMSDNE\n")) == ["GATTACA", "MSDNE"]


@pytest.mark.parametrize(
    "message",
    ["Sequence unavailable", "No UTR is annotated", "SEQUENCE NOT FOUND", "None", "no data"],
)
def test_an_exporters_message_is_not_a_protein(made, message):
    content = f">a\nNAN\n>b\n{message}\n>c\nMSDNEAKVLA GG\n"
    with pytest.raises(ShardError, match=f"line 3: .*the message '{message}'"):
        made(content)
    assert sequences(made(content, skip_bad=True)) == ["NAN", "MSDNEAKVLAGG"]
    with pytest.raises(ShardError, match=r"line 3: .*the message"):
        made(f"seq\nMSD\n{message}\n", "a.csv", text_key="seq")


@pytest.mark.parametrize(
    ("content", "kind"),
    [("@a\nGATTACA\n+\nFFFFFFF\n", "FASTQ"), ("# STOCKHOLM 1.0\na MSD\n//\n", "Stockholm")],
)
def test_other_files_of_sequences_are_refused_by_name(made, content, kind):
    with pytest.raises(ShardError, match=f"{kind}.*--from text"):
        made(content, "reads")


def test_words_below_a_quotation_are_not_taken_for_fasta(made):
    assert made("> to buy\nflour\neggs\n", "a.txt", "bytes").num_documents == 3
    with pytest.raises(ShardError, match="--from fasta or --from text"):
        made(">to buy\nflour\neggs\n", "a.txt", "bytes")
    notes = f"# Title\n\n> A quotation.\n\n{'-' * 30}\n\nSome text\n"
    assert made(notes, "a.md", "bytes").num_documents == 4
    assert sequences(made(">sp|1 x\nMSD\n", "a.txt")) == ["MSD"]


@pytest.mark.parametrize("format", ["megatron", "llmc", "raw"])
def test_a_document_can_be_traced_to_its_record(made, tmp_path, format):
    names = [f'sp|P{i}|é"' for i in range(9)]
    content = "".join(f">{name} note\n{'M' * i}\n" for i, name in enumerate(names))
    corpus = made(content, shard_tokens=12, format=format)
    assert len(corpus.shards) > 3
    assert ids(corpus) == ids(pickle.loads(pickle.dumps(corpus))) == names[1:]
    assert [id for part in corpus.split(1, 1) for id in ids(part)] == names[1:]
    assert corpus.document_id(-1) == names[-1]

    folder = corpus.shards[0].path.parent
    assert "no damage" in cli("verify", folder)
    assert ids(Corpus(folder / "*")) == names[1:]
    written(tmp_path / "nameless", [0, 4, 2], dtype="uint8")
    cli("convert", tmp_path / "nameless", folder, "--out", tmp_path / "both")
    assert ids(Corpus(tmp_path / "both")) == [None, *names[1:]]


def test_ids_from_a_column(made, corpus_of):
    table = "Entry,sequence\np1,MSD\n7,NEA\n"
    assert ids(made(table, "a.csv", text_key="sequence", id_key="entry")) == ["p1", "7"]
    assert ids(made(table, "a.csv", text_key="sequence")) == [None, None]
    assert corpus_of([5, 2]).document_id(0) is None
    with pytest.raises(ShardError, match="no 'id', which --id-key names, only 'Entry'"):
        made(table, "a.csv", text_key="sequence", id_key="id")
