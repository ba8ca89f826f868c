"""Starts the fetcher. It is run by its path, with the trainer's sys.path as its arguments."""

import os
import sys
import types

if __name__ == "__main__":
    sys.path[:] = sys.argv[1:]
    # An empty package stands in for tokenfeed, whose own start would import NumPy and the core.
    package = sys.modules["tokenfeed"] = types.ModuleType("tokenfeed")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]

    from tokenfeed._fetcher import descriptors

    control = descriptors.take_over()  # Before any library opens a file.

    from tokenfeed._fetcher.serve import main

    main(control)
