"""Make a throw-away certificate, so that two daemons on loopback can use mutual TLS."""

import subprocess
from pathlib import Path


def self_signed(folder: Path) -> dict[str, Path]:
    """Write a key and a certificate, and return the daemon's settings that name them."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bench -days 1"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    files = "-keyout", str(key), "-out", str(certificate)
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    return {"tls_cert": certificate, "tls_key": key, "tls_ca": certificate}
