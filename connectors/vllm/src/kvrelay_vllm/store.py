"""The Redis block store, with timeouts and a circuit breaker."""

import threading
import time
from collections.abc import Sequence

from .block import Fault
from .connection import Command, Reply, Value
from .errors import SetupError
from .keys import Key
from .log import log
from .memory import ServerMemory
from .memory_guard import MemoryGuard
from .session import BASE_TIMEOUT_SECONDS, Session
from .settings import Address, Settings

_LOOKUP_BATCH_KEY_COUNT = 1024  # keys per pipeline, so that a long prompt does not cause a timeout
_PROBE_INTERVAL_SECONDS = 1.0
_RECONNECT_INTERVAL_SECONDS = 0.25
# A server that is too slow for blocks may still answer probes, so after a call times out the store stays
# down for a backoff period, which doubles while timeouts recur.
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1.0, 30.0


def get_timeout_seconds(byte_count: int) -> float:
    """Returns the timeout for a transfer of byte_count bytes."""
    return BASE_TIMEOUT_SECONDS + byte_count / (10 << 20)


class Store:
    """No method raises on a Redis failure, and each returns immediately while the store is down.

    A background thread probes and reconnects, so no request waits for that. It is safe for concurrent use.
    """

    def __init__(self, settings: Settings, *, saves_blocks: bool = True):
        """Raises SetupError if Redis rejects settings. If Redis is unreachable, the store starts down.

        Unless saves_blocks is set, Redis's memory is not checked.
        """
        self._settings = settings
        self._session: Session | None = None
        self._timed_out_session: Session | None = None
        self._probe_trigger, self._closed_event = threading.Event(), threading.Event()
        try:
            self._session = Session(settings)
        except SetupError as error:
            raise SetupError(f"cannot use the store {settings}: {error}") from None
        except Exception as error:
            self._log_outage(error)
        self._reconnect_thread = threading.Thread(
            target=self._run_reconnect_loop, name="kvrelay-reconnect", daemon=True
        )
        self._reconnect_thread.start()
        self._memory_guard = MemoryGuard(str(settings), self._fetch_memory)
        if saves_blocks:
            self._memory_guard.start()

    @property
    def is_up(self) -> bool:
        return self._get_active_session() is not None

    @property
    def saves_paused(self) -> bool:
        """Whether a master with no maxmemory has reached its share of the host's memory."""
        return self._memory_guard.is_paused

    def get_sizes(self, keys: Sequence[Key]) -> list[int | None]:
        """Renews each value's TTL, and returns its size.

        The size is 0 if the value is not a string, and None if the key is missing or the store failed.
        """
        sizes: list[int | None] = []
        for start_index in range(0, len(keys), _LOOKUP_BATCH_KEY_COUNT):
            commands: list[Command] = []
            for key_name in map(str, keys[start_index : start_index + _LOOKUP_BATCH_KEY_COUNT]):
                commands.append(Command("PEXPIRE", (key_name, self._settings.ttl_ms)))
                commands.append(Command("STRLEN", (key_name,)))
            replies = self._run_pipeline(commands, 0)
            sizes += map(_parse_size, replies[0::2], replies[1::2])
        return sizes

    def read_values(self, entries: Sequence[tuple[Key, Sequence[memoryview]]]) -> list[Fault | None]:
        """Fills each entry's buffers with its unverified value, which must have their total size."""
        sizes = [sum(map(len, buffers)) for _, buffers in entries]
        # The range includes its end, so a longer value is detected but not transferred.
        commands = [
            Command("GETRANGE", (str(key), 0, size), buffers)
            for (key, buffers), size in zip(entries, sizes, strict=True)
        ]
        return list(map(_get_read_fault, self._run_pipeline(commands, sum(sizes)), sizes))

    def write_values(self, entries: Sequence[tuple[Key, Value]]) -> list[bool]:
        """Returns whether each entry was written."""
        byte_count = sum(len(buffer) for _, value in entries for buffer in value)
        if not self._memory_guard.admit_save(byte_count):
            return [False] * len(entries)
        commands = [Command("SET", (str(key), value, "PX", self._settings.ttl_ms)) for key, value in entries]
        return [isinstance(reply, int) for reply in self._run_pipeline(commands, byte_count)]

    def close(self) -> None:
        self._closed_event.set()
        self._probe_trigger.set()
        self._reconnect_thread.join()
        self._memory_guard.close()

    def _fetch_memory(self) -> list[ServerMemory]:
        if session := self._get_active_session():
            return session.fetch_memory()
        raise ConnectionError("the store is down")

    def _run_pipeline(self, commands: Sequence[Command], byte_count: int) -> Sequence[Reply | Fault]:
        """If the pipeline fails, each reply is a Fault."""
        if not (session := self._get_active_session()):
            return [Fault.ERROR] * len(commands)
        try:
            return session.run_pipeline(commands, get_timeout_seconds(byte_count))
        except TimeoutError:
            if session is self._session:
                self._timed_out_session = session
            self._probe_trigger.set()
            return [Fault.TIMEOUT] * len(commands)
        except Exception:  # a session that is closed during a call raises many exception types
            self._probe_trigger.set()  # only a failed probe marks the store down
            return [Fault.ERROR] * len(commands)

    def _get_active_session(self) -> Session | None:
        session = self._session
        return None if session is self._timed_out_session else session

    def _run_reconnect_loop(self) -> None:
        peers: list[Address] = []
        backoff_seconds, last_timeout_at, last_setup_error = 0.0, 0.0, ""
        while self._session or not self._closed_event.is_set():
            if session := self._session:
                peers = session.peers
                self._monitor_session(session)
                self._session = None
                session.close()
                if session is self._timed_out_session:
                    now = time.monotonic()
                    backoff_seconds = (
                        min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
                        if backoff_seconds and now - last_timeout_at < 2 * _MAX_BACKOFF_SECONDS
                        else _MIN_BACKOFF_SECONDS
                    )
                    last_timeout_at = now
                    self._closed_event.wait(backoff_seconds)
                continue
            try:
                self._session = Session(self._settings, peers)
                log.info("The store %s is up", self._settings)
            except Exception as error:
                # Each new SetupError, such as a changed password, is logged once.
                if isinstance(error, SetupError) and last_setup_error != str(error):
                    last_setup_error = str(error)
                    log.error(
                        "The store %s is reachable but cannot be used: %s", self._settings, last_setup_error
                    )
                self._closed_event.wait(_RECONNECT_INTERVAL_SECONDS)

    def _monitor_session(self, session: Session) -> None:
        """Returns when session has failed, or the store is closed."""
        while True:
            self._probe_trigger.wait(_PROBE_INTERVAL_SECONDS)
            self._probe_trigger.clear()
            if self._closed_event.is_set():
                return
            try:
                if session is self._timed_out_session:
                    raise TimeoutError("a call timed out")
                session.probe()
            except Exception as error:
                self._log_outage(error)
                return

    def _log_outage(self, cause: Exception) -> None:
        log.warning("The store %s is down; blocks are recomputed until it is back: %s", self._settings, cause)


def _parse_size(pexpire_reply: Reply | Fault, strlen_reply: Reply | Fault) -> int | None:
    # A missing key has length 0 too. If the server rejects PEXPIRE, an empty value counts as missing.
    if isinstance(strlen_reply, int):
        return strlen_reply if strlen_reply or pexpire_reply == 1 else None
    return 0 if _is_wrong_type(strlen_reply) else None


def _get_read_fault(reply: Reply | Fault, expected_size: int) -> Fault | None:
    if isinstance(reply, Fault):
        return reply
    if isinstance(reply, Exception):
        return Fault.SIZE if _is_wrong_type(reply) else Fault.ERROR
    if not reply:  # a missing key reads as empty, and the lookup has excluded empty values
        return Fault.VANISHED
    return None if reply == expected_size else Fault.SIZE


def _is_wrong_type(error: Exception | Fault) -> bool:
    return str(error).startswith("WRONGTYPE")
