"""Builds and runs proxy.cpp, which delays and counts the requests to a server."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

DELAY_MS = 50


class Traffic(NamedTuple):
    requests: int
    bytes: int  # Of the replies, with their headers.


class Proxy:
    def __init__(self, questions: IO[str], answers: IO[str]) -> None:
        self._questions, self._answers = questions, answers
        self._counted = Traffic(0, 0)
        self.port = int(answers.readline())

    def take_traffic(self) -> Traffic:
        """What has passed since the last call."""
        print(file=self._questions, flush=True)
        before, now = self._counted, Traffic(*map(int, self._answers.readline().split()))
        self._counted = now
        return Traffic(now.requests - before.requests, now.bytes - before.bytes)


@contextlib.contextmanager
def proxy_to(server_port: int, folder: Path) -> Iterator[Proxy]:
    source, program = Path(__file__).with_suffix(".cpp"), folder / "proxy"
    subprocess.run(["g++", "-O2", "-pthread", source, "-o", program], check=True)
    command = [str(program), str(server_port), str(DELAY_MS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdin
        assert run.stdout
        yield Proxy(run.stdin, run.stdout)
