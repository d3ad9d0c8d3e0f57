"""Notes SIGTERM, so that a process can end between two steps."""

import os
import signal
import threading
from typing import Any

EXIT_CODE = 128 + signal.SIGTERM


class Sigterm:
    def __init__(self) -> None:
        self.received = False
        self._before: Any = None

    def watch(self) -> None:
        """A handler that was there is called too. Only the main thread may handle signals."""
        if self._before is not None or threading.current_thread() is not threading.main_thread():
            return
        process = os.getpid()

        def handle(number: int, frame: Any) -> None:
            if os.getpid() != process:  # a forked child inherits this, and must still be able to end
                os._exit(EXIT_CODE)
            self.received = True
            if callable(before):
                before(number, frame)

        before = self._before = signal.signal(signal.SIGTERM, handle) or signal.SIG_DFL

    def release(self) -> None:
        if self._before is not None:
            signal.signal(signal.SIGTERM, self._before)
            self._before = None
