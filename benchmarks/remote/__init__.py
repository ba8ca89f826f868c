"""Training from an S3 server, beside the other loaders that stream. `make bench-remote` runs it."""
