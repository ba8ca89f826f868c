"""`prepare` stops when it is told to or can't go on, and says why."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from support.helpers import TOKENFEED
from support.preparing import assistant, byte_tokenizer, user
from tokenfeed import ShardError, TokenfeedError
from tokenfeed._tools.prepare.chat import template
from tokenfeed._tools.tokenizers.built_in import Bytes

# A signal may reach any thread, and then doesn't interrupt the main thread's system call.
BUSY = """
import signal, sys, threading, time, tokenfeed
from tokenfeed._tools.prepare.encoder import Encoder
Encoder.__call__ = lambda *_: (print(flush=True), time.sleep(30))
def interrupt():
    sys.stdin.buffer.raw.read(1)
    time.sleep(0.2)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
threading.Thread(target=interrupt).start()
tokenfeed.prepare(iter("ab"), sys.argv[1], tokenizer="bytes", workers=2)
"""


def test_ctrl_c_does_not_wait_for_a_busy_worker(tmp_path):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", BUSY, tmp_path], **pipes) as process:
        process.stdout.readline()
        # The pipes close only once the workers have ended too.
        assert process.communicate(b".", timeout=20)[1].endswith(b"KeyboardInterrupt\n")
    assert list(tmp_path.iterdir()) == []


def test_a_template_that_loops_is_stopped(made, monkeypatch):
    monkeypatch.setattr(template, "_MOST_SECONDS", 0.2)
    loop = "{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3
    with pytest.raises(ShardError, match=r"record 1: .*taken to loop.*--chat-template\.$"):
        made({"messages": [user("a"), assistant("b")]}, byte_tokenizer(loop), skip_bad=True)


def exhaust(*_):
    raise MemoryError


@pytest.mark.parametrize("failure", [exhaust, lambda: os.kill(os.getpid(), signal.SIGKILL)])
def test_a_lack_of_memory_names_the_record(made, monkeypatch, failure):
    real = Bytes.encode
    monkeypatch.setattr(Bytes, "encode", lambda s, text: failure() if text[99:] else real(s, text))
    with pytest.raises(TokenfeedError, match=r"record 2: memory ran out.*fewer --workers"):
        made([{"text": text} for text in ("a", "b" * 100, "c")], "bytes")


@pytest.mark.usefixtures("no_bytecode")
def test_a_limit_of_zero_on_the_size_of_files(tmp_path):
    (path := tmp_path / "a.txt").write_text("a")
    done = subprocess.run(
        [TOKENFEED, "prepare", path, "--out", tmp_path / "out", "--tokenizer", "bytes"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
        capture_output=True,
        text=True,
    )
    assert ("Traceback" in done.stderr, "File too large" in done.stderr) == (False, True)


AWKWARD = """
import multiprocessing, signal, sys, time, tokenfeed
signal.signal(signal.SIGCHLD, signal.SIG_IGN)

def texts():
    yield from ["a"] * 1100
    multiprocessing.get_context("fork").Process(target=time.sleep, args=[99], daemon=True).start()
    while True:
        yield "b" * 17_000_000

corpus = tokenfeed.prepare(texts(), sys.argv[1], tokenizer="bytes", workers=1, max_tokens="1M")
print(corpus.num_documents)
"""


def test_a_program_whose_own_children_hold_our_sockets(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", AWKWARD, tmp_path], capture_output=True, timeout=60
    )
    assert done.stdout == b"1101\n"
