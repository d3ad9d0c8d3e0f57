"""Encrypts and authenticates what the gateways send each other, with AES-GCM."""

import os

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from .keys import derived

_NONCE_BYTES, _TAG_BYTES = 12, 16


class MessageSeal:
    """Each run has a key of its own, so no message of an earlier one opens."""

    overhead = _NONCE_BYTES + _TAG_BYTES

    def __init__(self, key: str, run: str) -> None:
        self._cipher = AESGCM(derived(key, f"link of {run}"))

    def close(self, message: Tensor, context: bytes) -> Tensor:
        sealed = torch.empty(len(message) + self.overhead, dtype=torch.uint8, device="cpu")
        raw, nonce = sealed.numpy().data, os.urandom(_NONCE_BYTES)
        raw[:_NONCE_BYTES] = nonce
        self._cipher.encrypt_into(nonce, message.numpy().data, context, raw[_NONCE_BYTES:])
        return sealed

    def open(self, sealed: Tensor, context: bytes) -> Tensor:
        message, raw = torch.empty(len(sealed) - self.overhead, dtype=torch.uint8, device="cpu"), sealed.numpy().data
        try:
            self._cipher.decrypt_into(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], context, message.numpy().data)
        except InvalidTag:
            raise ValueError("The message was sealed with another key or context, or was altered.") from None
        return message
