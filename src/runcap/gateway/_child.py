"""The child of `runcap exec`: a process group of its own, which behaves as if the shell had started it.

Its own group lets us end all that it starts. The price is doing the shell's job control once more: the
terminal is handed over and taken back, signals are passed on, and when the child is suspended so are we.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import termios
import time
from collections.abc import Mapping, Sequence
from typing import Any

POLL_SECONDS = 0.05
TERM_SECONDS = 3
"""Between SIGTERM and SIGKILL."""

_PASSED_ON = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGTSTP),
)
_WANTS_TERMINAL = (signal.SIGTTIN, signal.SIGTTOU)


class Child:
    def __init__(self, command: Sequence[str], program: str | None, environment: Mapping[str, str]) -> None:
        self.had_terminal = False
        """Whether it was in the foreground when it ended."""
        self._terminal: int | None = None
        self._modes: list[Any] | None = None
        # In a pipeline a pager may need the terminal, so there the child gets it only by asking.
        self._wants_terminal = os.isatty(0) and os.isatty(1)
        for number in _PASSED_ON:
            # What nohup or a shell has us ignore, the child must inherit as ignored.
            if signal.getsignal(number) != signal.SIG_IGN:
                self._pass_on(number)
        # Descriptors that we inherited, such as a shell's <(...), are meant for the child.
        self._process = subprocess.Popen(
            command, executable=program, env=environment, process_group=0, close_fds=False
        )
        with contextlib.suppress(OSError):
            self._terminal = os.open("/dev/tty", os.O_RDWR)
        self._hand_over()

    def poll(self) -> int | None:
        """Its exit code, or minus the signal that ended it; None while it lives."""
        process = self._process
        if process.returncode is None:
            pid, status = os.waitpid(process.pid, os.WNOHANG | os.WUNTRACED)
            if pid and os.WIFSTOPPED(status):
                self._suspended(os.WSTOPSIG(status))
            elif pid:
                process.returncode = os.waitstatus_to_exitcode(status)
        return process.returncode

    async def end_group(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            self._signal(number)
            self._signal(signal.SIGCONT)
            give_up = time.monotonic() + (TERM_SECONDS if number == signal.SIGTERM else POLL_SECONDS)
            while (self.poll() is None or self._signal(0)) and time.monotonic() < give_up:
                await asyncio.sleep(POLL_SECONDS)
            if not self._signal(0):
                return

    def release(self, *, was_ended: bool) -> None:
        """Take the terminal back. A program that was ended may have left it raw."""
        self.had_terminal = self._foreground() == self._process.pid
        if self._terminal is not None:
            if self.had_terminal:
                self._give(os.getpgrp())
                if self._modes and (was_ended or (self._process.returncode or 0) < 0):
                    with contextlib.suppress(termios.error):
                        termios.tcsetattr(self._terminal, termios.TCSANOW, self._modes)
            os.close(self._terminal)
            self._terminal = None

    def _pass_on(self, number: int) -> None:
        def pass_on() -> None:
            if hasattr(self, "_process") and self._process.returncode is None:
                self._signal(number)

        asyncio.get_running_loop().add_signal_handler(number, pass_on)

    def _signal(self, number: int) -> bool:
        """Whether anyone was left to get it."""
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _suspended(self, number: int) -> None:
        if self._terminal is None:
            return  # there is no job control, so whoever stopped it will continue it
        wants = number in _WANTS_TERMINAL
        self._wants_terminal |= wants
        foreground = self._foreground()
        if not (wants and foreground in (os.getpgrp(), self._process.pid)):
            if foreground == self._process.pid:
                self._give(os.getpgrp())
            ours = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            os.killpg(os.getpgrp(), number if wants else signal.SIGTSTP)  # returns at the shell's fg or bg
            signal.signal(signal.SIGTSTP, ours)
        self._hand_over()
        self._signal(signal.SIGCONT)

    def _hand_over(self) -> None:
        if self._terminal is not None and self._wants_terminal and self._foreground() == os.getpgrp():
            with contextlib.suppress(termios.error):
                self._modes = self._modes or termios.tcgetattr(self._terminal)
            self._give(self._process.pid)

    def _foreground(self) -> int | None:
        with contextlib.suppress(OSError):
            return None if self._terminal is None else os.tcgetpgrp(self._terminal)
        return None

    def _give(self, group: int) -> None:
        assert self._terminal is not None
        # From the background, this call would itself suspend us.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with contextlib.suppress(OSError):
            os.tcsetpgrp(self._terminal, group)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
