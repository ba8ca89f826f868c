"""Each rule of the table, with ways to break it. Its advice must lead to a batch."""

import pytest
import torch

from support.helpers import written
from tokenfeed import Blend, ConfigError, ContextParallel, Loader, MaskedLM
from tokenfeed._settings.rules import RULES

MASKED = dict(transform=MaskedLM(1, (3, 9), ()), fields="labels")
ALONE = dict(rank=0, world_size=1)
OUT = object()


def sliced(layout, **options):
    return dict(context_parallel=ContextParallel(rank=0, size=2, layout=layout), **ALONE) | options


# The rule's arguments, what breaks it, and the way out: other values, or OUT to leave one out.
CASES = [
    ("shuffle packing", dict(shuffle="blocks"), dict(packing="dense")),
    ("shuffle packing", dict(shuffle="blocks", packing="single"), dict(shuffle=True)),
    ("lanes shuffle", dict(lanes=8, shuffle=True), dict(lanes=OUT)),
    ("lanes shuffle", dict(lanes=8, packing="dense"), dict(shuffle="blocks")),
    *(
        ("overflow packing", dict(overflow=overflow, packing=packing), dict(overflow=OUT))
        for overflow in ("drop", "truncate", "error", "crop")
        for packing in ("concat", "dense")
    ),
    ("drop_last repeat", dict(drop_last=True, repeat=True), dict(drop_last=OUT)),
    ("drop_last repeat", dict(drop_last=True, data="text text"), dict(drop_last=OUT)),
    ("random_offset packing", dict(random_offset=True), dict(packing="concat")),
    ("trim packing", dict(trim=8), dict(packing="single")),
    ("trim context_parallel", sliced("zigzag", trim=8, packing="single"), dict(trim=OUT)),
    (
        "trim max_segments",
        dict(trim=8, packing="single", max_segments=9, fields="cu_seqlens"),
        dict(max_segments=OUT),
    ),
    ("balance isolate", dict(balance=2, packing="concat"), dict(isolate=True)),
    ("fields packing", dict(fields=["transformers", "attention_mask"]), dict(packing="single")),
    *(
        ("fields transform", MASKED | dict(fields=["input_ids", field]), dict(fields="labels"))
        for field in ("targets", "loss_weights", "num_targets", "num_items_in_batch")
    ),
    ("ignore_index fields", dict(ignore_index=-1, fields="transformers"), dict(ignore_index=OUT)),
    ("max_segments batch_size", dict(max_segments=1, fields="cu_seqlens"), dict(max_segments=9)),
    ("pad_id dtype", dict(pad_id=2**31, dtype=torch.int32), dict(dtype=OUT)),
    ("dtype fields", dict(dtype=torch.int32, fields="labels"), dict(fields="input_ids")),
    ("first_position fields", dict(first_position=2), dict(fields="position_ids")),
    ("ignore_index fields", dict(ignore_index=-1, fields="input_ids"), dict(fields="labels")),
    ("max_segments fields", dict(max_segments=9), dict(fields="max_seqlen")),
    ("predict_bos fields", dict(predict_bos=True, fields="input_ids"), dict(predict_bos=OUT)),
    ("transform fields", MASKED | dict(fields="position_ids"), dict(transform=OUT)),
    ("pad_segments_to packing", dict(pad_segments_to=2, packing="dense"), dict(packing="single")),
    ("pad_segments_to seq_len", dict(pad_segments_to=5), dict(seq_len=10)),
    ("pad_segments_to isolate", dict(pad_segments_to=2, isolate=False), dict(isolate=True)),
    (
        "pad_segments_to transform fields",
        MASKED | dict(pad_segments_to=2, fields="transformers"),
        dict(pad_segments_to=OUT),
    ),
    ("data", dict(data="pairs text"), dict(data="pairs pairs")),
    ("data", dict(data="pairs scored"), dict(data="scored scored")),
    ("data packing", dict(data="pairs", packing="concat"), dict(packing="single")),
    ("data packing", dict(data="pairs", packing="dense"), dict(packing="best_fit")),
    ("data transform", MASKED | dict(data="pairs"), dict(transform=OUT)),
    ("data isolate", dict(data="pairs", isolate=False), dict(isolate=OUT)),
    ("data overflow", dict(data="pairs", overflow="crop"), dict(overflow="drop")),
    ("fields data", dict(data="pairs", packing="single", fields="pair_ids"), dict(fields=OUT)),
    ("fields data", dict(data="pairs", fields="reference_logps"), dict(data="scored")),
    ("predict_bos isolate", dict(predict_bos=True, isolate=False), dict(predict_bos=OUT)),
    ("predict_bos transform", MASKED | dict(predict_bos=True), dict(predict_bos=OUT)),
    ("predict_bos data", dict(predict_bos=True, data="chats"), dict(predict_bos=OUT)),
    ("predict_bos data", dict(predict_bos=True), dict(data="bos")),
    ("data fields", dict(data="bos", packing="single", fields="labels"), dict(fields="targets")),
    ("rank world_size", dict(rank=0), ALONE),
    ("context_parallel process_group", sliced("zigzag", rank=None, world_size=None), ALONE),
    ("context_parallel pad_segments_to", sliced("zigzag_segments"), dict(pad_segments_to=4)),
    ("context_parallel seq_len", sliced("contiguous", seq_len=9), dict(seq_len=10)),
    ("context_parallel seq_len", sliced("zigzag", seq_len=6), dict(seq_len=12)),
    ("context_parallel fields", sliced("zigzag", fields="transformers"), dict(fields="targets")),
    ("cuda_expand device", dict(cuda_expand=True), dict(cuda_expand=OUT)),
]


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    corpora = {
        "text": written(folder / "text", [5, 2], eos_id=2),
        "bos": written(folder / "bos", [1, 5], bos_id=1),
        "chats": written(folder / "chats", ([1, 5], [0, 1]), bos_id=1),
        "pairs": written(folder / "pairs", ([5, 6], [5, 7], 1)),
        "scored": written(folder / "scored", ([5, 6], [5, 7], 1, (-1.0, -2.0))),
    }

    def loader(data="text", **options):
        sources = {f"s{i}": (corpora[name], 1) for i, name in enumerate(data.split())}
        options = dict(seq_len=8, batch_size=2, packing="greedy") | options
        given = {name: value for name, value in options.items() if value is not OUT}
        return Loader(corpora.get(data) or Blend(sources), **given)

    return loader


def test_each_rule_is_given_where_it_is_broken_and_has_a_way_out(make):
    given = set()
    for arguments, options, way_out in CASES:
        with pytest.raises(ConfigError) as caught:
            make(**options)
        text = str(caught.value)
        [rule] = (r for r in RULES if r.arguments == arguments and text.endswith(r.advice))
        assert next(make(**options | way_out))
        given.add(rule)
    assert given == set(RULES)


def test_the_error_starts_with_the_values_or_the_source(make):
    with pytest.raises(ConfigError, match=r"^pad_segments_to=5 can't go with seq_len=8\. "):
        make(pad_segments_to=5)
    with pytest.raises(ConfigError, match=r"^source 's1' \(.*text.*\) can't go with the other"):
        make("pairs text")


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("balance", dict(balance=2)),
        ("shuffle='blocks'", dict(packing="dense", shuffle=True)),
        ("num_targets or num_labels", dict(fields="num_labels")),
        ("trim", dict(packing="single", trim=8)),
        ("num_pairs", dict(data="pairs")),
    ],
)
def test_the_limit_on_rows_that_each_rank_goes_through(make, cause, options):
    with pytest.raises(ConfigError, match=f"over the limit of 4,194,304 rows for {cause}"):
        next(make(batch_size=5, rank=0, world_size=2**20, **options))
