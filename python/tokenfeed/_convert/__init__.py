"""From other tools' tokens to a dataset of ours."""
