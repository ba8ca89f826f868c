"""`predict_bos`: whether the BOS of the next document is the target that ends a document."""

from collections.abc import Collection

from tokenfeed._base import ConfigError, check
from tokenfeed._order.stream import Stream

# The fields that it changes.
FIELDS = ("targets", "labels", "loss_weights", "num_targets", "num_labels", "num_items_in_batch")


def for_each_source(
    predict_bos: bool | None,
    stream: Stream,
    fields: Collection[str],
    *,
    isolate: bool,
    masked: bool,
) -> tuple[bool, ...]:
    """Empty if it is off for all. By default it is on where nothing else ends a document."""
    if predict_bos is not None and not check.flag("predict_bos", predict_bos):
        return ()
    chosen = []
    for _, corpus, _ in stream.sources:
        native = corpus._native
        obstacles = {
            "documents that are not isolated": not isolate,
            "a transform": masked,
            "loss weights": native.has_weights,
            "preference pairs": native.has_pairs,
        }
        obstacle = next(filter(obstacles.get, obstacles), None)
        if predict_bos and native.num_tokens and obstacle:
            raise ConfigError(f"predict_bos=True can't go with {obstacle}. Leave it out.")
        if predict_bos and native.num_tokens and native.first_id is None:
            raise ConfigError(
                f"{corpus._paths[0]}: predict_bos=True needs the id that its documents start with. "
                "Pass it to Corpus as bos_id."
            )
        is_wanted = predict_bos or native.last_id is None
        chosen.append(is_wanted and native.first_id is not None and obstacle is None)
    if not any(chosen) or not any(name in fields for name in FIELDS):
        return ()
    if is_lost(stream.order.packing, stream.order.pad_segments_to, fields):
        raise ConfigError(
            f"{stream.sources[chosen.index(True)].corpus._paths[0]}: a model learns to end these "
            "documents by predicting the next one's BOS. But 'labels' can hold that only in the "
            "next slot, which is padding with packing='single' or pad_segments_to. Train on "
            "'targets'; or pass predict_bos=False, to do without it."
        )
    return tuple(chosen)


def is_lost(packing: str, pad_segments_to: int, fields: Collection[str]) -> bool:
    """Whether the batches would have no place for the BOS that follows a document."""
    are_apart = packing == "single" or pad_segments_to > 1
    return are_apart and "labels" in fields and "targets" not in fields
