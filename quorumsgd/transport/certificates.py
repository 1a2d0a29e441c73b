"""A job's authority, and the certificates that it gives. Each names one rank, and a later one has a higher serial."""

import logging
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from quorumsgd.config.cluster import Peer
from quorumsgd.errors import InputError, check_format
from quorumsgd.transport.keys import warn_if_public

if TYPE_CHECKING:
    from cryptography import x509

log = logging.getLogger("quorumsgd")

FORMAT = 1
AUTHORITY = "authority"
DEFAULT_DAYS, AUTHORITY_DAYS, WARNING_DAYS = 365, 36_500, 7
CLOCK_SKEW = timedelta(days=1)
_BLOCK = r"\s+(-+BEGIN {0}-+[^-]+-+END {0}-+)"
_FILE = re.compile("quorumsgd certificate, format 1" + _BLOCK.format("PRIVATE KEY") + 2 * _BLOCK.format("CERTIFICATE"))


class Holder(NamedTuple):
    name: str  # a peer's slug
    serial: int
    expires: datetime

    @classmethod
    def of(cls, pem: bytes) -> Self:
        from cryptography import x509

        certificate = x509.load_pem_x509_certificate(pem)
        name = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value
        return cls(str(name), certificate.serial_number, certificate.not_valid_after_utc)

    def expiry(self) -> str | None:
        has_expired = self.expires < datetime.now(UTC)
        return f"its certificate expired on {self.expires:%Y-%m-%d at %H:%M} UTC" if has_expired else None


@dataclass(frozen=True, repr=False)
class Certificate:
    """A private key, its certificate and the authority's, each as PEM."""

    key: bytes
    own: bytes
    authority: bytes

    @classmethod
    def new_authority(cls) -> "Certificate":
        return _issue(None, AUTHORITY, AUTHORITY_DAYS)

    def issue(self, peer: Peer, days: float = DEFAULT_DAYS) -> "Certificate":
        return _issue(self, peer.slug, days)

    @property
    def holder(self) -> Holder:
        return Holder.of(self.own)

    @property
    def text(self) -> str:
        return f"quorumsgd certificate, format {FORMAT}\n" + (self.key + self.own + self.authority).decode()


def certificate_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.pem"


def renewal(name: str) -> str:
    return f"Get a new one from `quorumsgd keys CONFIG --renew {name}`."


def read_certificate(folder: Path, name: str) -> Certificate:
    path = folder if folder.is_file() else certificate_file(folder, name)
    remedy = "Make certificates with `quorumsgd keys` and this config, and copy each process its own file."
    if name == AUTHORITY:
        remedy = "Name the folder that has it with --out."
    try:
        text = path.read_text("latin-1")
    except OSError as error:
        raise InputError(f"keys: cannot read the certificate {path}: {error.strerror}. {remedy}") from None
    if version := re.search(r"quorumsgd certificate, format (\d{1,9})", text):
        check_format(f"keys: {path}", int(version[1]), FORMAT)
    certificate = _parsed(text)
    if certificate is None:
        raise InputError(f"keys: {path} is damaged, or is no certificate for transport grpc. {remedy}")
    holder = certificate.holder
    if holder.name != name:
        raise InputError(f"keys: {path} is the certificate of {holder.name}, not of {name}. Check the file and --rank.")
    if expiry := holder.expiry():
        raise InputError(f"keys: {name} cannot use {path}: {expiry}. {renewal(name)}")
    if holder.expires < datetime.now(UTC) + timedelta(days=WARNING_DAYS):
        log.warning(f"{path} expires on {holder.expires:%Y-%m-%d at %H:%M} UTC. {renewal(name)}")
    warn_if_public(path)
    return certificate


def _parsed(text: str) -> Certificate | None:
    from cryptography import x509
    from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    if not (parts := _FILE.search(text)):
        return None
    certificate = Certificate(*(f"{part}\n".encode() for part in parts.groups()))
    try:
        own = x509.load_pem_x509_certificate(certificate.own)
        own.verify_directly_issued_by(x509.load_pem_x509_certificate(certificate.authority))
        return certificate if load_pem_private_key(certificate.key, None).public_key() == own.public_key() else None
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        return None


def _issue(authority: Certificate | None, name: str, days: float) -> Certificate:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    signer = key if authority is None else serialization.load_pem_private_key(authority.key, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())

    def subject(common_name: str) -> x509.Name:
        job = x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, f"quorumsgd {(signer_id.key_identifier or b'').hex()}")
        return x509.Name([job, x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])

    builder = x509.CertificateBuilder(
        subject(AUTHORITY), subject(name), key.public_key(), time.time_ns(), now - CLOCK_SKEW, now + timedelta(days)
    )
    for extension in (signer_id, x509.SubjectKeyIdentifier.from_public_key(key.public_key())):
        builder = builder.add_extension(extension, critical=False)
    for extension_of_role in _extensions(name):
        builder = builder.add_extension(extension_of_role, critical=True)
    own = builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Certificate(private, own, own if authority is None else authority.own)


def _extensions(name: str) -> "list[x509.ExtensionType]":
    """Only the authority can sign, and only a server can listen. Servers also dial each other."""
    from cryptography import x509

    signs = name == AUTHORITY
    usage = x509.KeyUsage(not signs, False, False, False, False, signs, signs, False, False)
    if signs:
        return [x509.BasicConstraints(ca=True, path_length=0), usage]
    purposes = [x509.OID_CLIENT_AUTH, *[x509.OID_SERVER_AUTH] * name.startswith("server")]
    names = x509.SubjectAlternativeName([x509.DNSName(name)])
    return [x509.BasicConstraints(ca=False, path_length=None), usage, x509.ExtendedKeyUsage(purposes), names]
