"""The server's certificate, loaded before the model so that a mistake costs no wait."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tokenmill.exceptions import TokenmillError


def tls_context(
    *,
    certfile: str | None,
    keyfile: str | None,
    ca_certs: str | None,
    cert_reqs: int | None,
    ciphers: str | None,
) -> ssl.SSLContext | None:
    """None if no option is given. Each has the flag of its name with `--ssl-` before it."""
    if certfile is None:
        if keyfile or ca_certs or cert_reqs or ciphers:
            raise TokenmillError("The other --ssl- flags need --ssl-certfile.")
        return None
    if ca_certs and cert_reqs is None:
        raise TokenmillError("--ssl-ca-certs checks no client without --ssl-cert-reqs 2.")
    if cert_reqs and not ca_certs:
        raise TokenmillError("--ssl-cert-reqs needs the authorities to trust, in --ssl-ca-certs.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(cert_reqs or ssl.CERT_NONE)
    with _explained(f"the certificate {certfile} with the key in {keyfile or certfile}"):
        context.load_cert_chain(certfile, keyfile, password=_refuse_password)
    if ca_certs:
        with _explained(f"the authorities in {ca_certs}"):
            context.load_verify_locations(ca_certs)
    if ciphers:
        with _explained(f"the ciphers {ciphers}"):
            context.set_ciphers(ciphers)
    return context


def _refuse_password() -> NoReturn:
    """Left to itself, OpenSSL would ask at the terminal, and a service would hang."""
    raise TokenmillError("The TLS key is encrypted; give one that needs no password.")


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenmillError(f"Cannot use {what}: {error.strerror or error}") from None
