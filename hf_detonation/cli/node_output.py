"""Passes a node's output on to the terminal, and its end to the coordinator, which may outlive the machine."""

import codecs
import os
import secrets
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..elastic.launching.output_text import MOST_CHARACTERS, last_error, with_more
from ..elastic.transport.calls import Caller

_SENDING_SECONDS, _LAST_WORDS_SECONDS = 2.0, 1.0
# Even without news, for a coordinator that has started anew.
_REMINDING_SECONDS = 20.0


class NodeOutput:
    def __init__(self, name: str, client: Caller) -> None:
        self.name, self._client, self._stream = name, client, secrets.token_hex(8)
        self._text = self._of_script = self._unsent = ""
        self._sent = self._end = 0
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._is_known = False

    def start_sending(self) -> None:
        """Once the node has its name in the run."""
        if not self._is_known:
            self._is_known = True
            threading.Thread(target=self._keep_sending, name="hf_detonation output", daemon=True).start()

    def say(self, text: str) -> None:
        print(line := f"hf_detonation: {text}", flush=True)
        self._add(f"{line}\n")

    def last_error(self) -> str | None:
        """Of the latest start of the script."""
        return last_error(self._of_script)

    @contextmanager
    def capturing(self) -> Iterator[tuple[int, int]]:
        """Gives the descriptors for a child's two outputs. Where ours is a terminal, the child's is one too."""
        self._of_script, ends = "", {own: _like(own) for own in (1, 2)}
        pumps = [threading.Thread(target=self._pump, args=(read, own), daemon=True) for own, (read, _) in ends.items()]
        for pump in pumps:
            pump.start()
        try:
            yield ends[1][1], ends[2][1]
        finally:
            for _, write in ends.values():
                os.close(write)
            for pump in pumps:
                pump.join(_LAST_WORDS_SECONDS)  # a process that the script has left behind may hold its end open

    def send(self) -> None:
        """Does nothing if the coordinator does not answer."""
        with self._sending, suppress(OSError, ValueError):
            with self._lock:
                unsent, everything, start, end = self._unsent, self._text, self._sent, self._end
                self._unsent, self._sent = "", end
            place = {"name": self.name, "stream": self._stream, "start": start, "end": end}
            if self._is_known and not self._client.call("add_output", **place, text=unsent, is_all=False):
                self._client.call("add_output", **place, text=everything, is_all=True)

    def _keep_sending(self) -> None:
        sent_at = -_REMINDING_SECONDS
        while True:
            if self._unsent or time.monotonic() - sent_at > _REMINDING_SECONDS:
                self.send()
                sent_at = time.monotonic()
            time.sleep(_SENDING_SECONDS)

    def _pump(self, source: int, sink: int) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with suppress(OSError), open(source, "rb", buffering=0) as file:  # a terminal ends with an error
            while data := file.read(MOST_CHARACTERS):
                self._add(decoder.decode(data))
                with suppress(OSError):  # the terminal has gone, or the log's disk is full
                    while data:
                        data = data[os.write(sink, data) :]

    def _add(self, text: str) -> None:
        with self._lock:
            self._text, self._of_script = with_more(self._text, text), with_more(self._of_script, text)
            starts_anew = self._unsent.startswith("\r") or (not self._unsent and text.startswith("\r"))
            self._unsent = "\r" * starts_anew + with_more(self._unsent, text)
            self._end += len(text)


def _like(own: int) -> tuple[int, int]:
    """The end to read, and the end to write."""
    if not os.isatty(own):
        return os.pipe()
    read, write = os.openpty()
    termios.tcsetwinsize(write, termios.tcgetwinsize(own))
    modes = termios.tcgetattr(write)
    modes[1] &= ~termios.OPOST  # our own terminal turns line ends into what it needs
    termios.tcsetattr(write, termios.TCSANOW, modes)
    return read, write
