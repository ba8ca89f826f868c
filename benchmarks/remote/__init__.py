"""Training from an S3 server, beside the other loaders that stream."""
