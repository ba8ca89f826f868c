"""`predict_bos`: whether the BOS of the next document is the target that ends a document."""

from collections.abc import Collection

from tokenfeed._base import ConfigError, check, warn
from tokenfeed._order.stream import Stream


def checked(
    predict_bos: bool | None,
    stream: Stream,
    fields: Collection[str],
    *,
    isolate: bool,
    masked: bool,
) -> bool:
    corpora = [source.corpus for source in stream.sources if source.corpus.num_tokens]
    natives = [corpus._native for corpus in corpora]
    obstacles = {
        "documents that are not isolated": not isolate,
        "a transform": masked,
        "loss weights": any(native.has_weights for native in natives),
        "preference pairs": any(native.has_pairs for native in natives),
    }
    obstacle = next(filter(obstacles.get, obstacles), None)
    if predict_bos is None:
        endless = [
            c for c in corpora if c._options.bos_id is not None and c._native.last_id is None
        ]
        if endless and ("targets" in fields or "labels" in fields) and obstacle is None:
            warn(
                f"{endless[0]._paths[0]}: its documents start with bos_id and are isolated, so "
                "their last tokens have no target, and a model never learns to end one. Pass "
                "predict_bos=True to make BOS that target, or False to keep it so."
            )
        return False
    if not check.flag("predict_bos", predict_bos):
        return False
    if obstacle:
        raise ConfigError(f"predict_bos=True can't go with {obstacle}. Leave it out.")
    for corpus in corpora:
        if corpus._native.first_id is None:
            raise ConfigError(
                f"{corpus._paths[0]}: predict_bos=True needs the id that its documents start with. "
                "Pass it to Corpus as bos_id."
            )
    are_apart = stream.order.packing == "single" or stream.order.pad_segments_to > 1
    if are_apart and "labels" in fields and "targets" not in fields:
        warn(
            "predict_bos=True gives a label only to a BOS in the slot after a document's end, "
            "which is rare with packing='single' or pad_segments_to. Train on 'targets' instead."
        )
    return True
