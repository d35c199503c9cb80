"""Run the real `xinf` command, through pipes or on a terminal."""

import os
import pty
import select
import subprocess
import sys
from contextlib import contextmanager

XINF = [sys.executable, "-m", "xinf"]


def xinf(*arguments, stdin="", **popen):
    command = [*XINF, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, **popen)


def output(*arguments, **options):
    result = xinf(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def complaint(*arguments, **options):
    """The one line with which the command must fail."""
    result = xinf(*arguments, **options)
    assert result.returncode > 0
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    return line


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self._descriptor = descriptor
        self._unread = b""

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def read_until(self, text):
        """What is shown before `text` next appears."""
        while text.encode() not in self._unread:
            ready, _, _ = select.select([self._descriptor], [], [], 180)
            assert ready, f"{text!r} never appeared after {self._unread!r}"
            try:
                self._unread += os.read(self._descriptor, 65536)
            except OSError:
                raise AssertionError(f"it ended before {text!r}: {self._unread!r}") from None
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode().replace("\r\n", "\n")


@contextmanager
def on_terminal(*arguments, env=os.environ):
    """The command, on a terminal of its own. Typing "\\x03" there is a real Ctrl-C."""
    ours, theirs = pty.openpty()
    take_terminal = (
        "import os, signal, sys; os.login_tty(0);"
        "signal.signal(signal.SIGINT, signal.SIG_DFL);"  # a background test run ignores it
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", take_terminal, *XINF, *map(str, arguments)]
    with subprocess.Popen(command, stdin=theirs, env={**env, "TERM": "xterm"}) as process:
        os.close(theirs)
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
