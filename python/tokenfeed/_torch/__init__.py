"""All that needs torch: pinned memory, devices, ranks and DataLoaders."""
