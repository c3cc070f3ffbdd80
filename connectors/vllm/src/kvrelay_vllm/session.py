"""The connections to a Redis server, a Sentinel set or a Cluster, until the next reconnect."""

import math
import re
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.exceptions import MovedError, NoPermissionError
from redis.retry import Retry

from .connection import Command, Connection, ConnectionPool, Reply
from .credentials import Credentials
from .errors import SetupError
from .keys import KEY_PREFIX
from .log import log
from .memory import ServerMemory
from .settings import Address, Settings

BASE_TIMEOUT_SECONDS = 2.0
# While Redis replies READONLY, these are the minimum intervals between reconnects and between warnings.
_READ_ONLY_RECONNECT_INTERVAL_SECONDS = 1.0
_READ_ONLY_WARNING_INTERVAL_SECONDS = 60.0
_MAX_REDIRECT_COUNT = 3  # per command
# Redis copies a value for each reply. With many unsent replies its allocator releases that memory and faults
# it in again, which halves its rate. So a round trip ends after this many reply bytes from one server.
_ROUND_TRIP_REPLY_BYTES = 4 << 20
# OpenSSL's text for an alert from the server. In TLS 1.2, a missing certificate is a handshake failure.
_CLIENT_CERTIFICATE_ALERT = re.compile(
    r"alert ([a-z ]*certificate|unknown ca|decrypt error|handshake failure)"
)

_T = TypeVar("_T")
_Pipelines = dict[Address, list[tuple[int, Command]]]  # each command has the index of its reply


class _Route(NamedTuple):
    address: Address
    is_asking: bool = False  # the key's slot is migrating to address


class Session:
    """Clients for the current masters. It is safe for concurrent use.

    redis-py discovers and monitors the servers, and pipelines use this package's own connections.
    """

    def __init__(self, settings: Settings, peers: Iterable[Address] = ()):
        """Connects through the first address in settings.addresses or peers that replies."""
        self._settings = settings
        self._sentinel: redis.Redis | None = None
        self._client: redis.Redis | redis.RedisCluster | None = None
        self._masters: list[redis.Redis] = []
        self.peers: list[Address] = []  # a Cluster's masters
        self._next_reconnect_at = self._next_warning_at = -math.inf
        self._executor = ThreadPoolExecutor(16, "kvrelay-redis")
        self._pool = ConnectionPool(self._open_connection)
        try:
            self._call(lambda: self._connect({*settings.addresses, *peers}), 2 * BASE_TIMEOUT_SECONDS)
            self.probe()
        except Exception as error:
            self.close()
            raise self._translate_error(error) from None

    def run_pipeline(self, commands: Sequence[Command], timeout_seconds: float) -> list[Reply]:
        """Runs idempotent single-key commands on the calling thread, and follows a Cluster's redirects."""
        deadline = time.monotonic() + timeout_seconds
        try:
            return self._route_commands(commands, deadline)
        except TimeoutError:
            raise
        except OSError:  # the server may have closed the idle connections
            self._pool.discard_connections()
            return self._route_commands(commands, deadline)

    def probe(self) -> None:
        """Sends EXISTS for an unused key to every master. Unlike PING, that fails whenever a read would."""

        def probe_masters() -> None:
            for master in self._masters:
                with suppress(MovedError):
                    master.exists(f"{KEY_PREFIX}probe")
            if self._sentinel:
                with suppress(redis.ConnectionError):  # the master may be up while the Sentinel is down
                    if self._query_master_address() != self._address:
                        raise ConnectionError("the Sentinel has promoted another master")

        self._call(probe_masters)

    def fetch_memory(self) -> list[ServerMemory]:
        """Returns the INFO memory fields of each master. A field that the server omits is 0."""

        def fetch_server(master: redis.Redis) -> ServerMemory:
            info, options = master.info("memory"), master.get_connection_kwargs()
            max_bytes = info.get("maxmemory", 0)
            return ServerMemory(
                address=str(Address(options["host"], options["port"])),
                # Not used_memory_rss, which falls on swapping and may stay high after keys expire.
                used_bytes=info.get("used_memory", 0),
                max_bytes=max_bytes,
                host_bytes=info.get("total_system_memory", 0),
                replica_count=0 if max_bytes else master.info("replication").get("connected_slaves", 0),
            )

        def fetch_servers() -> list[ServerMemory]:
            masters, client = self._masters, self._client
            if isinstance(client, redis.RedisCluster):  # shards can be added during a session
                masters = [client.get_redis_connection(node) for node in client.get_primaries()]
            return [fetch_server(master) for master in masters]

        return self._call(fetch_servers)

    def close(self) -> None:
        """Closes the connections, which also aborts the calls in flight."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        for client in filter(None, [*self._masters, self._sentinel]):
            client.connection_pool.disconnect()

    def _route_commands(self, commands: Sequence[Command], deadline: float) -> list[Reply]:
        replies: dict[int, Reply] = {}
        routes = {index: self._find_route(command) for index, command in enumerate(commands)}
        for _ in range(1 + _MAX_REDIRECT_COUNT):
            for pipelines in _split_into_round_trips(commands, routes):
                replies |= self._send_and_receive(pipelines, deadline)
            errors = {
                index: str(replies[index]).split() for index in routes if not isinstance(replies[index], int)
            }
            error_codes = {words[0] for words in errors.values()}
            if "READONLY" in error_codes:
                self._replace_connections()
            if "MOVED" in error_codes and isinstance(self._client, redis.RedisCluster):
                self._call(self._client.nodes_manager.initialize)
            routes = {
                index: _parse_redirect(words, routes[index].address)
                for index, words in errors.items()
                if words[0] in ("MOVED", "ASK")
            }
            if not routes:
                break
        return [replies[index] for index in range(len(commands))]

    def _find_route(self, command: Command) -> _Route:
        if not isinstance(self._client, redis.RedisCluster):
            return _Route(self._address)
        node = self._client.get_node_from_key(command.arguments[0])
        return _Route(Address(node.host, node.port))

    def _send_and_receive(self, pipelines: _Pipelines, deadline: float) -> dict[int, Reply]:
        """Sends to every server before it reads from any, so that the servers work concurrently."""
        with ExitStack() as stack:
            connections = {address: stack.enter_context(self._pool.acquire(address)) for address in pipelines}
            for address, pipeline in pipelines.items():
                connections[address].send_commands((command for _, command in pipeline), deadline)
            return {
                index: connections[address].read_reply(command.destination, deadline)
                for address, pipeline in pipelines.items()
                for index, command in pipeline
            }

    def _open_connection(self, address: Address) -> Connection:
        settings, credentials = self._settings, self._settings.credentials

        def open_socket() -> socket.socket:
            tcp_socket = socket.create_connection(address, BASE_TIMEOUT_SECONDS)
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return _start_tls(tcp_socket, address.host, settings)

        commands = []
        if credentials.has_password:
            commands.append(Command("AUTH", credentials.get_credentials()))
        if settings.db:
            commands.append(Command("SELECT", (settings.db,)))
        connection, deadline = Connection(self._call(open_socket)), time.monotonic() + BASE_TIMEOUT_SECONDS
        with ExitStack() as stack:
            stack.callback(connection.close)
            for command in commands:
                connection.send_commands([command], deadline)
                if isinstance(reply := connection.read_reply((), deadline), Exception):
                    raise self._translate_error(reply)
            stack.pop_all()
        return connection

    def _replace_connections(self) -> None:
        """Makes later calls open new connections, without interrupting the calls in flight.

        After a failover behind a DNS name or a proxy, open connections still reach the former master.
        The session stays up, since a replica serves loads.
        """
        now = time.monotonic()
        if now < self._next_reconnect_at:
            return
        self._next_reconnect_at = now + _READ_ONLY_RECONNECT_INTERVAL_SECONDS
        if now >= self._next_warning_at:
            self._next_warning_at = now + _READ_ONLY_WARNING_INTERVAL_SECONDS
            log.warning(
                "The store %s is a read-only replica; reconnecting, and dropping saves until it is a master",
                self._settings,
            )
        self._pool.discard_connections()
        for master in self._masters:
            master.connection_pool.update_active_connections_for_reconnect()
            master.connection_pool.disconnect(inuse_connections=False)

    def _call(self, operation: Callable[[], _T], timeout_seconds: float = BASE_TIMEOUT_SECONDS) -> _T:
        """Runs operation on another thread, since a socket's timeout covers neither DNS nor several reads."""
        try:
            return self._executor.submit(operation).result(timeout_seconds)
        except (TimeoutError, redis.TimeoutError):
            raise TimeoutError(f"no reply in {timeout_seconds:.1f} s") from None

    def _connect(self, addresses: set[Address]) -> None:
        settings = self._settings
        self._address, mode = self._find_reachable_address(addresses)
        if mode == "cluster":
            self._client = redis.RedisCluster(
                url=f"redis://{self._address}",  # connection_class is ignored without url
                startup_nodes=[ClusterNode(*self._address)],
                **self._build_client_options(settings.credentials),
            )
            nodes = self._client.get_primaries()
            self._masters = [self._client.get_redis_connection(node) for node in nodes]
            self.peers = [Address(node.host, node.port) for node in nodes]
            return
        if mode == "sentinel":
            self._sentinel = self._create_client(self._address, settings.sentinel_credentials)
            self._address = self._query_master_address()
        self._client = self._create_client(self._address, settings.credentials, settings.db)
        self._masters = [self._client]

    def _find_reachable_address(self, addresses: set[Address]) -> tuple[Address, str]:
        """Queries all addresses concurrently, since one unresponsive server would exhaust the timeout."""
        executor = ThreadPoolExecutor(len(addresses), "kvrelay-hello")
        addresses_by_future = {
            executor.submit(self._get_server_mode, address): address for address in addresses
        }
        executor.shutdown(wait=False)
        errors = []
        for future in as_completed(addresses_by_future):
            try:
                return addresses_by_future[future], future.result()
            except (redis.RedisError, OSError, SetupError) as error:
                errors.append(self._translate_error(error))
        raise max(errors, key=lambda error: isinstance(error, SetupError))

    def _get_server_mode(self, address: Address) -> str:
        """Returns the server's mode, validated against the URL. It uses HELLO, which no ACL can deny."""
        settings = self._settings
        with self._create_client(
            address, settings.sentinel_credentials if settings.master else settings.credentials
        ) as client:
            hello_reply = client.execute_command("HELLO", 2)
        mode: str = hello_reply[hello_reply.index(b"mode") + 1].decode()
        if settings.master and mode != "sentinel":
            raise SetupError(
                f"{address} is not a Sentinel: list the Sentinel addresses, or use a redis:// URL"
            )
        if not settings.master and mode == "sentinel":
            raise SetupError(f"{address} is a Sentinel: write redis+sentinel://{address}/<master's name>")
        if mode == "cluster" and settings.db:
            raise SetupError("a Cluster has only database 0: remove the database number from the store URL")
        if mode == "standalone" and settings.addresses != (address,):
            raise SetupError(f"{address} is not a Cluster node: specify one host in the store URL")
        return mode

    def _query_master_address(self) -> Address:
        assert self._sentinel is not None
        master_name = self._settings.master
        reply = self._sentinel.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", master_name)
        if not reply:
            raise SetupError(f"the Sentinel monitors no master named {master_name!r}: correct the store URL")
        return Address(reply[0].decode(), int(reply[1]))

    def _create_client(self, address: Address, credentials: Credentials, db: int = 0) -> redis.Redis:
        pool = redis.ConnectionPool(
            host=address.host, port=address.port, db=db, **self._build_client_options(credentials)
        )
        return redis.Redis.from_pool(pool)

    def _build_client_options(self, credentials: Credentials) -> dict[str, Any]:
        return {
            "connection_class": _build_connection_class(self._settings),
            "credential_provider": credentials if credentials.has_password else None,
            "protocol": 2,
            "driver_info": None,
            "retry": Retry(NoBackoff(), 0),  # Store's reconnect loop retries
            "socket_connect_timeout": BASE_TIMEOUT_SECONDS,
            "socket_timeout": BASE_TIMEOUT_SECONDS,
        }

    def _translate_error(self, error: Exception) -> Exception:
        """Converts configuration errors to SetupError, and returns other errors unchanged."""
        message = str(error)
        if "CERTIFICATE_VERIFY_FAILED" in message:
            return SetupError(
                f"the server certificate was not accepted: check the hostname and store-ca ({message})"
            )
        if self._settings.tls and _CLIENT_CERTIFICATE_ALERT.search(message):
            return SetupError(
                f"the server rejected the client certificate: check store-cert and its issuer ({message})"
                if self._settings.tls.cert_file
                else f"the server requires a client certificate: set store-cert and store-key ({message})"
            )
        if isinstance(error, redis.AuthenticationError) or message.startswith(("WRONGPASS", "NOAUTH")):
            hint = ", and the URL's sentinel_password" if self._settings.master else ""
            return SetupError(f"authentication failed: check the user and store-password-file{hint}")
        if isinstance(error, NoPermissionError) or isinstance(error.__cause__, NoPermissionError):
            return SetupError(
                f"the user lacks a permission: grant those in docs/vllm-connector.md ({message})"
            )
        if message.startswith("DB index"):
            return SetupError(f"the server has no database {self._settings.db}: correct the store URL")
        if message.startswith("unknown command"):  # this reply quotes the arguments, and so the password
            return SetupError("the server lacks a command: use Redis 6 or later, with no command renamed")
        return error


def _split_into_round_trips(commands: Sequence[Command], routes: dict[int, _Route]) -> Iterable[_Pipelines]:
    round_trips: dict[int, _Pipelines] = {}
    reply_bytes: dict[Address, int] = {}
    for index, (address, is_asking) in routes.items():
        offset = reply_bytes.get(address, 0)
        reply_bytes[address] = offset + sum(map(len, commands[index].destination))
        pipeline = round_trips.setdefault(offset // _ROUND_TRIP_REPLY_BYTES, {}).setdefault(address, [])
        if is_asking:
            pipeline.append((index, Command("ASKING")))  # the next reply replaces this one's
        pipeline.append((index, commands[index]))
    return round_trips.values()


def _parse_redirect(words: Sequence[str], sender: Address) -> _Route:
    """Parses the words of a MOVED or ASK error. An empty host is the sender's."""
    host, _, port = words[2].rpartition(":")
    return _Route(Address(host or sender.host, int(port)), words[0] == "ASK")


def _start_tls(tcp_socket: socket.socket, host: str, settings: Settings) -> socket.socket:
    """Returns tcp_socket itself if settings have no TLS."""
    if not settings.tls:
        return tcp_socket
    # Managed clusters announce IP addresses, but their certificate has the hostname of the URL.
    server_name = settings.addresses[0].host if len(settings.addresses) == 1 else host
    with tcp_socket:  # wrap_socket detaches it, so this closes it only if the files are invalid
        return settings.tls.load_context().wrap_socket(tcp_socket, server_hostname=server_name)


def _build_connection_class(settings: Settings) -> type[redis.Connection]:
    class TlsConnection(redis.Connection):
        def _connect(self) -> socket.socket:
            return _start_tls(super()._connect(), self.host, settings)  # type: ignore[no-untyped-call]

    return TlsConnection
