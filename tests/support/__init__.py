"""What the tests share: files to read, plain Python models to compare with, and helpers.

The benchmarks import `megatron_core`, `originals` and `servers`, so those have types and no pytest.
"""
