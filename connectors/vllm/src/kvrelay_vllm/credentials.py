"""The password and certificates of Redis connections.

The files are read for each new connection, not for each session. Redis keeps authenticated connections
after a rotation, so a session stays up while its pools open further ones.
"""

import ssl
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from redis import CredentialProvider

from .errors import SetupError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


@dataclass(frozen=True)
class Credentials(CredentialProvider):
    user: str = ""
    password: str = field(default="", repr=False)
    password_file: str = ""  # replaces password

    @property
    def has_password(self) -> bool:
        return bool(self.password or self.password_file)

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        """Returns the arguments of AUTH, with the current content of password_file."""
        password = self.password
        if self.password_file:
            password = _read_file("store-password-file", self.password_file).rstrip("\r\n")
        return (self.user, password) if self.user else (password,)


@dataclass(frozen=True)
class TlsFiles:
    """The paths of PEM files. Each may be empty."""

    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""

    def load_context(self) -> ssl.SSLContext:
        """Returns a context for the current content of the files."""
        paths = {"store-ca": self.ca_file, "store-cert": self.cert_file, "store-key": self.key_file}
        return _create_context(self, *(path and _read_file(setting, path) for setting, path in paths.items()))


class _AlertSocket(ssl.SSLSocket):
    """Reports the server's alert in place of a failed send.

    In TLS 1.3, the server rejects a client certificate after the client's handshake has returned, so the
    first send races with the connection's reset.
    """

    def send(self, data: "ReadableBuffer", flags: int = 0) -> int:
        try:
            return super().send(data, flags)
        except (ConnectionError, ssl.SSLEOFError):
            self.recv(1)
            raise


@lru_cache(maxsize=1)  # Parsing the system's CAs is slow.
def _create_context(files: TlsFiles, ca_pem: str, _cert_pem: str, _key_pem: str) -> ssl.SSLContext:
    """_cert_pem and _key_pem are only part of the cache key, since load_cert_chain accepts only paths."""

    def reject_encrypted_key() -> NoReturn:  # OpenSSL would otherwise prompt on the terminal.
        raise SetupError(f"store-key: {files.key_file} is encrypted: expected an unencrypted key")

    try:
        # The comments in a CA bundle may contain non-ASCII characters, which the ssl module rejects.
        context = ssl.create_default_context(cadata=ca_pem.encode("ascii", "replace").decode() or None)
    except ssl.SSLError:
        raise SetupError(f"store-ca: {files.ca_file} contains no certificate: expected a PEM file") from None
    if files.cert_file:
        try:
            context.load_cert_chain(files.cert_file, files.key_file, reject_encrypted_key)
        except OSError as error:
            raise SetupError(
                f"store-cert and store-key must be a PEM certificate and its key ({error})"
            ) from None
    context.sslsocket_class = _AlertSocket
    return context


def _read_file(setting: str, path: str) -> str:
    try:
        content = Path(path).read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise SetupError(f"{setting}: {error}") from None
    except UnicodeError:
        raise SetupError(f"{setting}: {path} is not UTF-8 text") from None
    if not content.strip("\r\n"):
        raise SetupError(f"{setting}: {path} is empty")
    return content
