"""Runs code as `python -c` does, but in a fork of a process that has already imported torch.

That saves seconds each time. The fork ends as any Python program does, so tests may watch it exit.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap


class WarmPython:
    def __init__(self, **env):
        """`env` has the variables that must be set before Python starts."""
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, __file__]
            self._parent = subprocess.Popen(command, stdin=theirs, env=os.environ | env)

    def run(self, code, *arguments, env=None, cwd="."):
        request = [textwrap.dedent(code), list(map(str, arguments)), env or {}, str(cwd)]
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            socket.send_fds(
                self._line, [json.dumps(request).encode()], [out.fileno(), errors.fileno()]
            )
            status = int(self._line.recv(99))
            out.seek(0)
            errors.seek(0)
            return subprocess.CompletedProcess(request, status, out.read(), errors.read())

    def output_of(self, code, *arguments):
        """What the code printed. It must end well and quietly."""
        done = self.run(code, *arguments)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def close(self):
        self._line.close()
        self._parent.wait()


def fork_for_a_request():
    """Returns only in a fork, with the code that it is to run."""
    with socket.socket(fileno=os.dup(0)) as line:
        while (received := socket.recv_fds(line, 1 << 16, 2))[0]:
            request, outputs, *_ = received
            if (child := os.fork()) == 0:
                for number, output in enumerate(outputs, 1):
                    os.dup2(output, number)
            for output in outputs:
                os.close(output)
            if child == 0:
                code, sys.argv[1:], env, cwd = json.loads(request)
                os.environ.update(env)
                os.chdir(cwd)
                signal.alarm(60)
                return code
            line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.exit()


if __name__ == "__main__":
    import torch  # noqa: F401

    gc.freeze()  # Or each fork would visit and copy all of torch's objects as it exits.
    exec(fork_for_a_request())
