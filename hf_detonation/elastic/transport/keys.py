"""What follows from the run's secret: the certificate for mutual TLS with the coordinator, and other keys."""

import hashlib
import os
import ssl
import tempfile
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

VARIABLE = "HF_DETONATION_KEY"
_LEAST_CHARACTERS = 16


def secret() -> str:
    """A key that was pasted, or read from a file, may have brought a line end along."""
    if len(key := os.environ.get(VARIABLE, "").strip()) >= _LEAST_CHARACTERS:
        return key
    problem = f"has under {_LEAST_CHARACTERS} characters, so it could be guessed" if key else "is not set"
    raise ValueError(
        f"{VARIABLE} {problem}. Make a key with `openssl rand -hex 16`, and export the same one for the coordinator, "
        "every node and `status`."
    )


@cache
def _stretched(key: str) -> bytes:
    """Slow to compute, since anyone who reaches the coordinator can try guesses against its certificate."""
    return hashlib.scrypt(os.fsencode(key), salt=b"hf-detonation", n=1 << 15, r=8, p=1, maxmem=1 << 26, dklen=32)


def derived(key: str, purpose: str) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, purpose.encode()).derive(_stretched(key))


@cache
def tls_context(key: str, server: bool) -> ssl.SSLContext:
    """Both sides derive the same certificate from the key, show it, and trust no other."""
    private = Ed25519PrivateKey.from_private_bytes(derived(key, "coordinator"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "hf-detonation")])
    valid = datetime(1970, 1, 2, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, *valid)
    pem = serialization.Encoding.PEM
    certificate = builder.sign(private, None).public_bytes(pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    with tempfile.TemporaryDirectory() as folder:  # `ssl` reads a private key from a file alone
        path = Path(folder, "key.pem")
        own = private.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path.write_bytes(own + certificate)
        context.load_cert_chain(path)
    return context
