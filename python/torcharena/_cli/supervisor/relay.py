"""Passes on the signals that are sent to the supervisor, and ends it as the program ended.

A signal for the whole process group, such as Ctrl-C, reaches the program by itself and must not
come twice. Nothing in a signal says whom it was for, so a witness in the same group is asked.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

# Faults are the supervisor's own, and job control must stop it too.
_OWN = {
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGPIPE),
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU),
}
HELD = signal.valid_signals() - _OWN

# It inherits the blocked signals, and says whether the one that it is asked about has come.
_WITNESS = """import _signal, posix
while asked := posix.read(0, 1):
    posix.write(1, b"y" if _signal.sigtimedwait([asked[0]], 0.05) else b"n")
"""


class Relay:
    """The signals in `HELD` must be blocked already."""

    def __init__(self, program: int, arguments: Sequence[str]) -> None:
        self._program = program
        # With the program's arguments, so that `pkill -f` finds both or neither.
        command = [sys.executable, "-I", "-S", "-c", _WITNESS, *arguments]
        pipe = subprocess.PIPE
        self._witness = subprocess.Popen(command, 0, None, pipe, pipe, subprocess.DEVNULL)
        # It can be read once a child has ended.
        self.child_has_ended, self._bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def witness(self) -> int:
        return self._witness.pid

    def stop(self) -> None:
        self._program = 0
        self._witness.kill()
        self._witness.wait()

    def _serve(self) -> NoReturn:
        while True:
            sent = signal.sigwaitinfo(HELD)
            with contextlib.suppress(OSError):
                if sent.si_signo == signal.SIGCHLD:
                    os.write(self._bell, b".")
                elif not self._was_for_the_group(sent.si_signo) and self._program:
                    # The program takes the supervisor for the process that started it.
                    target = os.getppid() if sent.si_pid == self._program else self._program
                    if target:
                        os.kill(target, sent.si_signo)

    def _was_for_the_group(self, number: int) -> bool:
        assert self._witness.stdin and self._witness.stdout
        try:
            self._witness.stdin.write(bytes([number]))
            return self._witness.stdout.read(1) == b"y"
        except OSError:
            return False


def end_by_signal(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    # The first process of a container is immune to default actions.
    os._exit(128 + number)
