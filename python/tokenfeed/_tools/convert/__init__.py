"""`tokenfeed convert`: from other tools' tokens, or from a `Corpus`, to a dataset of ours."""
