"""Notes the signals that ask a process to stop, so that it can end between two steps."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import wrapt

EXIT_CODE = 128 + signal.SIGTERM


def stop_signals() -> list[signal.Signals]:
    """SIGTERM, Ctrl-C and a terminal's hangup. The last two stay ignored where they are, as under `nohup`."""
    optional = signal.SIGINT, signal.SIGHUP
    return [signal.SIGTERM, *(each for each in optional if signal.getsignal(each) != signal.SIG_IGN)]


def exit_at_stop_signals(code: int | None = None) -> None:
    """For a command, whose `finally` blocks then run. By default the code tells which signal it was."""
    for number in stop_signals():
        signal.signal(number, lambda number, _: sys.exit(128 + number if code is None else code))
    outlive_output()


class Sigterm:
    def __init__(self) -> None:
        self.received = False
        self._before: dict[int, Any] = {}

    def watch(self) -> None:
        """A handler of the script's own is called too. Only the main thread may handle signals."""
        if self._before or threading.current_thread() is not threading.main_thread():
            return
        process = os.getpid()

        def handle(number: int, frame: Any) -> None:
            if os.getpid() != process:  # a forked child inherits this, and must still be able to end
                os._exit(EXIT_CODE)
            self.received, before = True, self._before[number]
            if number == signal.SIGINT:
                self._end_at_next_interrupt()
            if callable(before) and before is not signal.default_int_handler:
                before(number, frame)

        self._before = {each: signal.getsignal(each) or signal.SIG_DFL for each in stop_signals()}
        for number in self._before:
            signal.signal(number, handle)
        outlive_output()

    def release(self) -> None:
        for number, before in self._before.items():
            signal.signal(number, before)
        self._before = {}

    def _end_at_next_interrupt(self) -> None:
        """A handler in Python would not run while the process waits in a collective. A notebook's kernel must live."""
        signal.signal(signal.SIGINT, self._before[signal.SIGINT] if "ipykernel" in sys.modules else signal.SIG_DFL)
        if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun passes a second Ctrl-C on as SIGTERM
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def outlive_output() -> None:
    """From now on, printing does not fail when the terminal or the pipe has gone, or the log's disk is full."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, _Forgiving(stream))


class _Forgiving(wrapt.ObjectProxy):
    def write(self, text: str) -> int:
        self._attempt(self.__wrapped__.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self.__wrapped__.flush)

    def _attempt(self, method: Callable[..., Any], *args: Any) -> None:
        try:
            method(*args)
        except OSError as error:
            if error.errno in (errno.EIO, errno.EPIPE):  # for good, and for whoever else holds the stream
                with suppress(OSError), open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), self.__wrapped__.fileno())
