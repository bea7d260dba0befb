"""Writes the certificates of one cluster: an authority's, and one that it signs for each of Dask's roles."""

from __future__ import annotations

import datetime
import os
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tilewright.errors import InputError

AUTHORITY = "ca.pem"
VALID_DAYS = 3 * 365
_CONNECTS, _LISTENS = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH
ROLES = {"scheduler": [_CONNECTS, _LISTENS], "worker": [_CONNECTS, _LISTENS], "client": [_CONNECTS]}
_PUBLIC, _PRIVATE = 0o644, 0o600


def files_of(folder: Path, role: str) -> tuple[Path, Path]:
    """Its certificate and its private key."""
    return folder / f"{role}.pem", folder / f"{role}.key"


def write_certificates(folder: Path) -> None:
    """The authority's key is kept nowhere, so nobody can sign another."""
    signer = ec.generate_private_key(ec.SECP256R1())
    files = {folder / AUTHORITY: (_certificate("authority", signer, signer), _PUBLIC)}
    for role in ROLES:
        key, (certificate_path, key_path) = ec.generate_private_key(ec.SECP256R1()), files_of(folder, role)
        files[certificate_path] = _certificate(role, key, signer), _PUBLIC
        files[key_path] = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()), _PRIVATE
    if present := [path for path in files if os.path.lexists(path)]:
        raise InputError(f"{present[0]} exists, and a cluster may depend on it: choose another folder, or delete it")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for path, (content, mode) in files.items():
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content)
    except OSError as error:
        raise InputError(f"cannot write the certificates to {folder}: {error.strerror}") from None


def _certificate(role: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey) -> bytes:
    now, is_authority = datetime.datetime.now(datetime.UTC), key is signer
    builder = (
        x509.CertificateBuilder()
        .subject_name(_name(role))
        .issuer_name(_name("authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # a board's clock may be behind
        .not_valid_after(now + datetime.timedelta(days=VALID_DAYS))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if not is_authority:
        builder = builder.add_extension(x509.ExtendedKeyUsage(ROLES[role]), critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(Encoding.PEM)


def _name(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"tilewright {role}")])
