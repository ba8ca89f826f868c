"""tokenfeed beside other loaders, and beside the limit that memory sets. `make bench` runs it."""
