"""The connector's settings, with the same names and syntax as kvrelay's flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from .credentials import Credentials, TlsFiles
from .errors import SetupError

_SETTING_NAMES = "store", "store-ttl", "store-ca", "store-password-file", "store-cert", "store-key"
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    scheme: str
    addresses: tuple[Address, ...]
    master: str  # the Sentinel master name; empty without Sentinel
    db: int
    credentials: Credentials
    sentinel_credentials: Credentials
    tls: TlsFiles | None = None
    ttl_ms: int = 3_600_000

    def __str__(self) -> str:
        """Returns the URL without its credentials."""
        path = "".join(f"/{quote(str(part))}" for part in (self.master, self.db) if part)
        return f"{self.scheme}://{','.join(map(str, self.addresses))}{path}"


def read_settings(extra_config: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Reads each setting from extra_config, or else from its KVRELAY_* variable in environ."""
    if unknown_names := sorted(set(extra_config) - set(_SETTING_NAMES)):
        raise SetupError(
            f"kv_connector_extra_config has the unknown key {unknown_names[0]!r}: "
            f"the settings are {', '.join(_SETTING_NAMES)}"
        )
    url, ttl, ca_file, password_file, cert_file, key_file = (
        str(extra_config.get(name, environ.get(f"KVRELAY_{name.upper().replace('-', '_')}", ""))).strip()
        for name in _SETTING_NAMES
    )
    if not url:
        raise SetupError("no store is set: put a Redis URL in KVRELAY_STORE, or in the setting store")
    settings = _parse_url(url)
    if ttl:
        settings = replace(settings, ttl_ms=_parse_ttl(ttl))
    credentials = replace(settings.credentials, password_file=password_file)
    if password_file and credentials.password:
        raise SetupError("both the store URL and store-password-file set a password: keep one")
    if credentials.user and not credentials.has_password:
        raise SetupError("the store URL has a user and no password: add store-password-file")
    if bool(cert_file) != bool(key_file):
        raise SetupError("set both store-cert and store-key, or neither")
    tls = TlsFiles(ca_file, cert_file, key_file) if settings.scheme.startswith("rediss") else None
    if not tls and (ca_file or cert_file):
        raise SetupError(
            f"{'store-ca' if ca_file else 'store-cert'} needs TLS: start the store URL with rediss"
        )
    # An invalid file is an error even while Redis is unreachable.
    credentials.get_credentials()
    if tls:
        tls.load_context()
    return replace(settings, credentials=credentials, tls=tls)


def _parse_url(url: str) -> Settings:
    """Never quotes url in an error: any part of a malformed URL may belong to the password."""
    if not re.match(r"(?i)rediss?(\+sentinel)?://", url):
        raise SetupError(
            "the store URL must start with redis://, rediss://, redis+sentinel:// or rediss+sentinel://"
        )
    # urlsplit does not accept a list of hosts.
    parts = re.fullmatch(r"([^:]+)://(?:([^/?#\s]*)@)?([^/?#@]*)(/[^?#@]*)?(?:\?([^#@]*))?", url)
    if not parts or re.search(r"%(?![0-9a-fA-F]{2})", url):
        raise SetupError(
            "the store URL is malformed: percent-encode any / ? # @ % or space in a password, "
            "or use store-password-file"
        )
    scheme, user_info, hosts, path, query = parts.groups("")
    scheme, path, parameters = scheme.lower(), path.strip("/"), dict(parse_qsl(query, keep_blank_values=True))
    master, default_port, sentinel_credentials = "", 6379, Credentials()
    if scheme.endswith("+sentinel"):
        master, _, path = path.partition("/")
        if not master:
            raise SetupError("the store URL lacks the master's name: write redis+sentinel://host:26379/name")
        default_port = 26379
        sentinel_credentials = Credentials(
            parameters.pop("sentinel_username", ""), parameters.pop("sentinel_password", "")
        )
    if parameters:
        raise SetupError(
            "the store URL has an unknown parameter: the only ones are sentinel_username and "
            "sentinel_password, with redis+sentinel://"
        )
    if not re.fullmatch(r"[0-9]{0,9}", path):
        raise SetupError("the store URL has a path that is not a database number: write redis://host:6379/0")
    user, _, password = user_info.partition(":")
    addresses = tuple(_parse_address(host, default_port) for host in hosts.split(","))
    credentials = Credentials(unquote(user), unquote(password))
    return Settings(scheme, addresses, unquote(master), int(path or 0), credentials, sentinel_credentials)


def _parse_address(address: str, default_port: int) -> Address:
    try:
        url = urlsplit(f"//{address.strip()}")
        if url.hostname and " " not in url.hostname and url.port != 0:
            return Address(url.hostname, url.port or default_port)
    except ValueError:
        pass  # the exception message quotes address
    raise SetupError("the store URL has an invalid host or port: write redis://host:6379")


def _parse_ttl(ttl: str) -> int:
    term_pattern = r"(\d+(?:\.\d*)?|\.\d+)(ms|s|m|h)"
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(term_pattern, ttl))
    if not re.fullmatch(f"(?:{term_pattern})+", ttl) or not 0.001 <= seconds < 2**63 / 1e9:
        raise SetupError(f"store-ttl is {ttl!r}: expected a duration of at least 1ms, such as 1h or 1h30m")
    return round(seconds * 1000)
