"""The private parts of `tokenfeed.integrations.transformers`."""
