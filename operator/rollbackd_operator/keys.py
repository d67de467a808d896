"""The operator's signing key and webhook certificate, which it makes once and keeps in a Secret."""

import base64
import secrets
import ssl
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from rollbackd_operator.kube.client import ApiError, Kube
from rollbackd_operator.kube.mirror import Mirror
from rollbackd_operator.kube.objects import SECRETS, WEBHOOKS, Key, Object, dig

LIFETIME = timedelta(days=3650)
RENEW_BEFORE = timedelta(days=365)


@dataclass(frozen=True, repr=False)
class Keys:
    seed: bytes
    certificate: bytes
    private_key: bytes

    def tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.certificate + self.private_key)
            file.flush()
            context.load_cert_chain(file.name)
        return context


async def load_keys(kube: Kube, namespace: str, name: str) -> Keys:
    while True:
        secret = await kube.get(SECRETS, namespace, name)
        stored = {field: base64.b64decode(value) for field, value in (dig(secret, "data") or {}).items()}
        data = completed(stored, f"{name}.{namespace}.svc", datetime.now(UTC))
        if data == stored:
            return Keys(data["signing.key"], data["tls.crt"], data["tls.key"])
        encoded = {"data": {field: base64.b64encode(value).decode() for field, value in data.items()}}
        try:
            if secret:
                await kube.update(SECRETS, secret | encoded)
            else:
                await kube.create(SECRETS, {"metadata": {"namespace": namespace, "name": name}} | encoded)
        except ApiError as error:
            if error.code != 409:  # Otherwise another operator was first, and its keys are the ones to use.
                raise


def completed(data: dict[str, bytes], host: str, now: datetime) -> dict[str, bytes]:
    """Adds what is missing. A signing key is never replaced, since running sidecars trust no other."""
    data = {"signing.key": secrets.token_bytes(32)} | data
    if "tls.key" in data and _serves(data.get("tls.crt", b""), host, now):
        return data
    return data | _issue(host, now)


def _serves(pem: bytes, host: str, now: datetime) -> bool:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        hosts = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    return x509.DNSName(host) in list(hosts) and certificate.not_valid_after_utc > now + RENEW_BEFORE


def _issue(host: str, now: datetime) -> dict[str, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "rollbackd")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return {
        "tls.crt": certificate.public_bytes(pem),
        "tls.key": key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    }


class CaBundle:
    """Keeps the API server trusting our certificate, also after a tool has put the chart's version back."""

    def __init__(self, kube: Kube, configurations: Mirror, keys: Keys) -> None:
        self._kube = kube
        self._configurations = configurations
        self._bundle = base64.b64encode(keys.certificate).decode()

    def is_in_place(self) -> bool:
        found = self._configurations.objects.values()
        return bool(found) and all(self._patched(each) == each for each in found)

    async def reconcile(self, key: Key) -> None:
        configuration = self._configurations.objects.get(key)
        if configuration and (patched := self._patched(configuration)) != configuration:
            await self._kube.update(WEBHOOKS, patched)

    def _patched(self, configuration: Object) -> Object:
        hooks = configuration["webhooks"]
        trusting = [hook | {"clientConfig": hook["clientConfig"] | {"caBundle": self._bundle}} for hook in hooks]
        return configuration | {"webhooks": trusting}
