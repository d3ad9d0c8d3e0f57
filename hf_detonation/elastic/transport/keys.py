"""The run's secret, and the certificate for mutual TLS that follows from it.

The certificate only shows who holds the secret. TLS 1.3 makes each connection's own keys anew, so recorded traffic
stays secret even if that leaks later.
"""

import hashlib
import os
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

VARIABLE = "HF_DETONATION_KEY"
_LEAST_CHARACTERS = 16


def secret() -> str:
    """The key that is set, or else the one that a coordinator has kept on this machine."""
    # A key that was pasted, or read from a file, may have brought a line end along.
    if len(key := os.environ.get(VARIABLE, "").strip() or kept()) >= _LEAST_CHARACTERS:
        return key
    problem = f"has under {_LEAST_CHARACTERS} characters, so it could be guessed" if key else "is not set"
    raise ValueError(
        f"{VARIABLE} {problem}. Export the key that `hf-detonation coordinate` prints, on every node and for `status`. "
        "It makes one where none is set, as `openssl rand -hex 16` would."
    )


def kept_path() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "hf-detonation", "key")


def kept() -> str:
    """The key that `keep` has written, if there is one."""
    with suppress(OSError, ValueError):
        return kept_path().read_text().strip()
    return ""


def keep(key: str) -> str:
    """Writes it where only this user can read it."""
    kept_path().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=kept_path().parent, delete=False) as file:
        file.write(f"{key}\n")
    os.replace(file.name, kept_path())
    return key


@cache
def _stretched(key: str) -> bytes:
    """Slow to compute, since anyone who reaches the coordinator can try guesses against its certificate."""
    return hashlib.scrypt(os.fsencode(key), salt=b"hf-detonation", n=1 << 15, r=8, p=1, maxmem=1 << 26, dklen=32)


@cache
def tls_context(key: str, server: bool) -> ssl.SSLContext:
    """Both sides derive the same certificate from the key, show it, and trust no other."""
    private = Ed25519PrivateKey.from_private_bytes(_stretched(key))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hf-detonation")])
    valid = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, *valid)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(private, None).public_bytes(pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0  # so every connection shows the key
    context.load_verify_locations(cadata=certificate.decode())
    with tempfile.TemporaryDirectory() as folder:  # `ssl` reads a private key from a file alone
        path = Path(folder, "key.pem")
        own = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path.write_bytes(own + certificate)
        context.load_cert_chain(path)
    return context
