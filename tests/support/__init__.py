"""What the tests share: files to read, plain Python models to compare with, and helpers."""
