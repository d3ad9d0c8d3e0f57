"""Waiting for other processes: how long it takes, and what a warning or an error then says."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

THIS_NODE = "the other processes of this node"
OTHER_NODES = "the other nodes"
EVERYONE = "the other processes"
_GLOO_ERROR = re.compile("gloo/|caused pair closure")  # they have no class of their own
_ADVICE = (
    "Look for an earlier error in their logs, and check that they run the same steps and can reach this machine "
    "(`hf-detonation doctor` tests that; GLOO_SOCKET_IFNAME chooses the network interface). "
    "If they are only slow, raise timeout_seconds."
)


class Waits:
    """Those of this process's main thread."""

    def __init__(self) -> None:
        self.patience_seconds = 60.0
        """After this, a warning names the node that is waited for."""
        self.seconds = 0.0
        """Spent on waits that other nodes take part in."""
        self.since: float | None = None
        """When the present wait began, for whichever peers."""
        self.name_absent: Callable[[str], str] = lambda peers: ""
        """After a failed wait for some peers, a sentence on the nodes that did not arrive."""

    def busy_clock(self) -> float:
        """In seconds. It leaves out the waits for other nodes."""
        return time.perf_counter() - self.seconds


WAITS = Waits()


class NoAnswer(RuntimeError):
    """From nodes that the message names."""


@contextmanager
def waiting_for(peers: str) -> Iterator[None]:
    """Count the time, and say what to check at a timeout or a closed connection."""
    with timed(peers), explained(peers, every_error=True):
        yield


@contextmanager
def timed(peers: str) -> Iterator[None]:
    if WAITS.since is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    began = WAITS.since = time.perf_counter()
    try:
        yield
    finally:
        WAITS.since = None
        WAITS.seconds += (time.perf_counter() - began) * (peers != THIS_NODE)


@contextmanager
def explained(peers: str, every_error: bool = False) -> Iterator[None]:
    """Without `every_error` the body does other work too, so only some errors come from waiting."""
    try:
        yield
    except RuntimeError as error:
        from torch.distributed import DistError  # only here, since `launch` imports this file

        lost = every_error or isinstance(error, DistError | NoAnswer) or _GLOO_ERROR.search(str(error))
        if not lost or is_silence(error):
            raise
        if isinstance(error, NoAnswer):
            raise RuntimeError(f"{error} {_ADVICE}") from error
        # Amid other work, the wait may have been one of FSDP's inside the node.
        absent = WAITS.name_absent(peers) if peers != THIS_NODE and WAITS.since is not None else ""
        raise RuntimeError(f"No answer from {peers}. {absent}{_ADVICE} The cause: {error}") from error


def is_silence(error: Exception) -> bool:
    """Whether it is one that `explained` has raised."""
    return _ADVICE in str(error)


def silence_warning(absent: str, seconds: float) -> str:
    return (
        f"This node has waited {seconds:.0f} s for {absent}, and goes on waiting until timeout_seconds. "
        "Look at the log, the data and the network there."
    )
