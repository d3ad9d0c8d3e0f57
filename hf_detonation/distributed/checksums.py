"""The CRC-32 in the last word of a message, by which a launcher's link finds damage."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

ADVICE = "Check the nodes' memory and network, and resume from the last checkpoint."


def seal(message: np.ndarray) -> None:
    message[-4:].view(np.uint32)[0] = zlib.crc32(message[:-4].data)


def check_seals(messages: Iterable[tuple[int, np.ndarray]]) -> None:
    """Raise at the first damaged message. Each comes with the replica that has sent it."""
    for replica, message in messages:
        if message[-4:].view(np.uint32)[0] != zlib.crc32(message[:-4].data):
            raise RuntimeError(f"The payload of replica {replica} does not match its checksum. {ADVICE}")


class Checksums:
    """The `Screen` of a link that needs every member: it leaves nobody out, and raises at any damage."""

    def sign_parts(self, message: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        for part in parts:
            seal(part)

    def unfit_parts(self, table: np.ndarray, parts: Mapping[int, np.ndarray]) -> dict[int, str]:
        check_seals(parts.items())
        return {}

    def sign_result(self, result: np.ndarray) -> None:
        seal(result)

    def unfit_results(self, table_of: Callable[[int], np.ndarray], results: Mapping[int, np.ndarray]) -> dict[int, str]:
        check_seals(results.items())
        return {}
