"""Throw-away authorities and certificates."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, name="test authority"):
        self.key, self.name = ec.generate_private_key(ec.SECP256R1()), _name(name)
        self.pem = self._sign(self.name, self.key, x509.BasicConstraints(True, None))

    def _sign(self, subject, key, extension):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self.name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        return (
            builder.add_extension(extension, True).sign(self.key, hashes.SHA256()).public_bytes(PEM)
        )

    def issue(self, folder, trusting=None):
        """Write a daemon's three files, and return the settings that name them."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        files = {
            "tls_cert": self._sign(_name("daemon"), key, names),
            "tls_key": key.private_bytes(PEM, *plain),
            "tls_ca": b"".join(authority.pem for authority in trusting or [self]),
        }
        folder.mkdir(exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return {name: folder / name for name in files}


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
