"""What all benchmarks share: their data, sizes, clocks, processes, targets and reports."""
