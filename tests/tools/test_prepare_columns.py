"""A column or a key that changes what is trained is applied or refused. Others are harmless."""

import json

import pandas
import pytest

from support.helpers import documents, weights
from support.preparing import assistant, shown, stock, texts, trained, user
from tokenfeed import ConfigError, ShardError

QWEN = stock("qwen2_5")
TRIES = [user("Sky?"), assistant("Red."), user("Again."), assistant("Blue.")]
ANSWERED = {"prompt": "Sky?", "completion": "Blue."}


def answers(corpus, tokenizer=QWEN):
    runs = (run for text in shown(corpus, tokenizer) for run in trained(text))
    return [run.removesuffix("<|im_end|>\n") for run in runs]


@pytest.fixture(params=["records", "jsonl", "csv", "parquet"])
def saved(request, tmp_path_factory):
    """Saves records as pandas does."""

    def save(*records):
        if request.param == "records":
            return list(records)
        frame, path = (
            pandas.DataFrame(records),
            tmp_path_factory.mktemp("in") / f"a.{request.param}",
        )
        {
            "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
            "csv": lambda: frame.to_csv(path),
            "parquet": lambda: frame.to_parquet(path),
        }[request.param]()
        return path

    return save


@pytest.mark.parametrize(
    "mask",
    [
        {"message_loss_mask": [0, 0, 0, 1]},
        {"turn_mask": [False, True]},
        {"loss_mask": [0, 0.0, 0, 1]},
    ],
)
def test_a_mask_of_turns(made, saved, mask):
    assert answers(made(saved({"messages": TRIES, **mask}))) == ["Blue."]
    assert answers(made(saved({"messages": TRIES, **mask}), ignore=list(mask))) == ["Red.", "Blue."]


@pytest.mark.parametrize(
    "off",
    [
        {"loss_mask": 0},
        {"step_loss_mask": 0},
        {"masked": True},
        {"trainable": False},
        {"learn": 0},
    ],
)
def test_a_turn_that_is_turned_off(made, off):
    assert answers(made({"messages": [TRIES[0], TRIES[1] | off, *TRIES[2:]]})) == ["Blue."]


@pytest.mark.parametrize("history", [[["Sky?", "Red."]], TRIES[:2]])
def test_a_history_comes_first(made, saved, history):
    records = saved(
        {"instruction": "Sky?", "output": "Red.", "history": []},
        {"instruction": "Again.", "output": "Blue.", "history": history},
    )
    expected = made([{"messages": TRIES[:2]}, {"messages": TRIES}])
    assert shown(made(records), QWEN) == shown(expected, QWEN)
    corpus = made(records, "bytes")
    assert (texts(corpus)[1], sum(weights(corpus)[1])) == ("Sky?\n\nRed.\n\nAgain.Blue.$", 6)


def test_with_chat_alpacas_text_is_not_used(made):
    record = {"instruction": "Sky?", "input": "", "output": "Red.", "text": "### Sky? ### Red."}
    assert documents(made(record, chat=True)) == documents(made({"messages": TRIES[:2]}))


def test_a_column_can_set_the_templates_thinking(made, saved):
    gptoss = stock("gptoss")
    [text] = shown(made(saved({"messages": TRIES[:2], "reasoning_effort": "high"}), gptoss), gptoss)
    assert "Reasoning: high" in text
    gemma, chat = stock("gemma4"), {"messages": TRIES[:2]}
    on, off = shown(
        made(saved(*(chat | {"enable_thinking": is_on} for is_on in (True, False))), gemma), gemma
    )
    assert ("<|think|>" in on, "<|think|>" in off) == (True, False)


def test_labels_of_0_and_1_are_flags(made, saved):
    def labelled(*labels):
        return saved(*({"prompt": "q", "completion": f"a{n}", "label": n} for n in labels))

    with pytest.raises(ShardError, match=r"KTO data, and its 'label' is 0.*--ignore label"):
        made(labelled(1, 0), "bytes")
    assert texts(made(labelled(1, 0), "bytes", skip_bad=True)) == ["qa1$"]
    assert texts(made(labelled(1, 0), "bytes", ignore="label")) == ["qa1$", "qa0$"]
    assert texts(made(labelled(1, 0), "bytes", completion_key="label")) == ["q1$", "q0$"]
    assert made(labelled(1, 0, 2), "bytes").num_documents == 3
    assert texts(made(saved({"text": "a", "label": 0}), "bytes")) == ["a$"]


UNFIT = [
    ("rejected_response", "Green."), ("rejected_messages", TRIES[:2]), ("images", ["a.png"]),
    ("video", "a.mp4"), ("Complex_CoT", "Hm."), ("reasoning", "Hm."), ("loss_mask", [0, 1, 1]),
    ("message_loss_mask", [1, 0, 0, 1]), ("mask", "Assistant"), ("loss_multiplier", 0.5),
    ("train_on_last_turn", True), ("roles_to_train", ["user"]), ("train", False),
    ("history", [["a", "b", "c"]]), ("history", "User: a"), ("rejected_answer", 41),
]  # fmt: skip


@pytest.mark.parametrize(("name", "value"), UNFIT)
def test_a_column_that_cannot_be_applied_is_an_error(made, saved, name, value):
    for record in ({"messages": TRIES}, ANSWERED):
        with pytest.raises(ShardError, match=f"{name!r}, which .*--ignore {name}\\."):
            made(saved(record | {name: value}))


def test_such_columns_can_be_ignored(made, saved):
    ignored = made(saved({"messages": TRIES, **dict(UNFIT)}), ignore=list(dict(UNFIT)))
    assert answers(ignored) == ["Red.", "Blue."]


@pytest.mark.parametrize(
    ("turn", "name"),
    [
        (assistant("Red.", train_detail=[{"begin_offset": 0, "train": False}]), "train_detail"),
        (assistant("Red.", thought="Hm."), "thought"),
        (assistant("Red.", mask=1), "mask"),
        (assistant("Red.", label=0), "label"),
        (assistant("Red.", has_loss=False), "has_loss"),
        (assistant([{"type": "text", "text": "Red.", "train": False}]), "train"),
        (user("See.", images=["a.png"]), "images"),
        (user("See.", training=True), "training"),
    ],
)
def test_a_key_that_cannot_be_applied_is_an_error(made, turn, name):
    record = {"messages": [TRIES[0], turn, *TRIES[2:]]}
    with pytest.raises(ShardError, match=f"message 2 .*{name!r}.*--ignore {name}"):
        made(record)
    assert answers(made(record, ignore=name))[-1] == "Blue."


def test_ignoring_a_column_leaves_the_turns_key_of_that_name(made):
    chat = [TRIES[0], TRIES[1] | {"weight": 0}, TRIES[2], TRIES[3] | {"reasoning": "Look."}]
    record, qwen3 = {"messages": chat, "weight": 0.5, "reasoning": "A judge's."}, stock("qwen3")
    corpus = made(record, qwen3, ignore=["weight", "reasoning"])
    assert answers(corpus, qwen3) == ["<think>\nLook.\n</think>\n\nBlue."]


def test_an_answer_beside_a_chat_that_lacks_it(made):
    record = {"messages": TRIES[:3], "response": "Blue."}
    with pytest.raises(ShardError, match="--prompt-key messages --completion-key response"):
        made(record)
    assert answers(made(record, prompt_key="messages", completion_key="response")) == ["Blue."]


def test_an_image_from_python_and_tools_outside_a_chat(made):
    for more in ({"image": object()}, {"tools": json.dumps([{"name": "sum"}])}):
        with pytest.raises(ShardError, match=f"--ignore {min(more)}"):
            made(ANSWERED | more)


HARMLESS = {
    "source": "web", "id": 7, "score": 0, "category": "train", "split": "train", "loss": 2.5,
    "weight": 1, "images": [], "reasoning": "", "rejected_model": "m", "num_images": 0,
    "has_reasoning": False, "reasoning_tokens": 12, "labels": ["maths"], "history": "Asthma.",
    "docker_image": "a:1", "channel": "analysis", "rejection_reason": "none given",
    "requires_reasoning": "no", "mask_ratio": 0.15, "pii_masked": True,
}  # fmt: skip


def test_other_columns_are_harmless(made, saved):
    chat = [m | {"weight": 1, "id": 1, "channel": "general", "score": 0} for m in TRIES]
    assert answers(made(saved({"messages": chat, **HARMLESS}))) == ["Red.", "Blue."]
    assert texts(made(saved(ANSWERED | HARMLESS), "bytes")) == ["Sky?Blue.$"]
    assert texts(made(saved({"text": "a", "images": ["a.png"], "mask": 1}), "bytes")) == ["a$"]
    pair = {"prompt": "a", "chosen": "b", "rejected": "c", "rejected_response": "c"}
    assert texts(made(saved(pair), "bytes")) == ["ab$ac$"]


def test_a_file_whose_column_says_that_it_mixes_splits(made, saved):
    rows = saved({"text": "a", "split": "train"}, {"text": "b", "split": "Test_sft"})
    with pytest.raises(ShardError, match=r"records of test and train.*--ignore split"):
        made(rows, "bytes")
    assert texts(made(rows, "bytes", ignore="split")) == ["a$", "b$"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ignore": 5}, "a list of names"),
        ({"allow": "all"}, "'dna'"),
        ({"ignore": "a", "text_key": "a"}, "so does another option"),
    ],
)
def test_bad_names(made, options, cause):
    with pytest.raises(ConfigError, match=cause):
        made(ANSWERED, **options)
