"""Encrypts and authenticates what the gateways send each other, with AES-GCM."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .keys import derived

_NONCE_BYTES, _TAG_BYTES = 12, 16


class MessageSeal:
    """Each run has a key of its own, so no message of an earlier one opens."""

    overhead = _NONCE_BYTES + _TAG_BYTES

    def __init__(self, key: str, run: str) -> None:
        self._cipher = AESGCM(derived(key, f"link of {run}"))

    def close(self, message: bytes, context: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, message, context)

    def open(self, sealed: memoryview, context: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
        except InvalidTag:
            raise ValueError("it was altered, or sealed with another key or context") from None
