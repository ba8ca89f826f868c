"""Prints a benchmark's figures beside their targets."""

import sys


class Report:
    def __init__(self) -> None:
        self._missed = False

    def note(self, label: str, figure: str) -> None:
        print(f"{label:<58}{figure}", flush=True)

    def check(self, label: str, figure: str, target: str, met: bool) -> None:
        self._missed |= not met
        self.note(label, f"{figure:<14}target {target}: {'met' if met else 'MISSED'}")

    def finish(self) -> None:
        sys.exit(int(self._missed))
