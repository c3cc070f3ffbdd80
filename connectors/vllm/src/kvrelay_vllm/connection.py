"""RESP2 pipelines whose values move directly between a socket and the caller's buffers.

redis-py copies each value and parses it in Python. Here a value takes about two system calls, since each call
releases and reacquires the GIL, which the model thread needs.
"""

import socket
import ssl
import struct
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from redis.exceptions import ResponseError

from .settings import Address

_READ_SIZE = 4096  # for reply lines; the part of a value that follows a line is copied
_MAX_SEND_BUFFER_COUNT = 1024  # IOV_MAX
_DEADLINE_CHECK_INTERVAL = struct.pack("ll", 0, 100_000)  # a struct timeval of 0.1 s

Value = Sequence[bytes | memoryview]  # the concatenation of these buffers
Reply = int | ResponseError  # an integer, the length of a string, or an error


class Command(NamedTuple):
    name: str
    arguments: tuple[str | int | Value, ...] = ()  # in a routed command, the first is the key
    destination: Sequence[memoryview] = ()  # receives a string reply that has exactly this total length


class Connection:
    """Not thread-safe, except for abort. No buffer is accessed after a method returns or raises."""

    def __init__(self, connected_socket: socket.socket):
        self._socket = connected_socket
        self._is_tls = isinstance(connected_socket, ssl.SSLSocket)
        self._unread = b""
        if not self._is_tls:
            # With Python's own timeout, a socket is non-blocking, and a call transfers only part of a value.
            connected_socket.settimeout(None)
            for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
                connected_socket.setsockopt(socket.SOL_SOCKET, option, _DEADLINE_CHECK_INTERVAL)

    def send_commands(self, commands: Iterable[Command], deadline: float) -> None:
        buffers, index = _encode_commands(commands), 0
        while index < len(buffers):
            if self._is_tls:
                sent_bytes = self._call_socket(deadline, self._socket.send, buffers[index])
            else:
                window = buffers[index : index + _MAX_SEND_BUFFER_COUNT]
                sent_bytes = self._call_socket(deadline, self._socket.sendmsg, window)
            while index < len(buffers) and sent_bytes >= len(buffers[index]):
                sent_bytes -= len(buffers[index])
                index += 1
            if sent_bytes:
                buffers[index] = memoryview(buffers[index])[sent_bytes:]

    def read_reply(self, destination: Sequence[memoryview], deadline: float) -> Reply:
        line = self._read_line(deadline)
        reply_type, content = line[:1], line[1:]
        if reply_type == b":":
            return int(content)
        if reply_type == b"+":
            return len(content)
        if reply_type == b"-":
            return ResponseError(content.decode(errors="replace"))
        if reply_type != b"$" or not content.isdigit():
            raise ConnectionError(f"the server sent the unexpected reply {line[:40]!r}")
        length = int(content)
        if length == sum(map(len, destination)):
            for buffer in destination:
                self._read_into(buffer, deadline)
        else:
            discard_buffer = memoryview(bytearray(min(length, 1 << 20)))
            for offset in range(0, length, 1 << 20):
                self._read_into(discard_buffer[: length - offset], deadline)
        if self._read_line(deadline):
            raise ConnectionError(f"the server sent a string longer than its length of {length}")
        return length

    def abort(self) -> None:
        """Makes the call in progress and all later calls fail."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket.shutdown is not thread-safe

    def close(self) -> None:
        self._socket.close()

    def _read_line(self, deadline: float) -> bytes:
        while (end := self._unread.find(b"\r\n")) < 0:
            buffer = bytearray(_READ_SIZE)
            self._unread += buffer[: self._call_socket(deadline, self._socket.recv_into, buffer)]
        line, self._unread = self._unread[:end], self._unread[end + 2 :]
        return line

    def _read_into(self, buffer: memoryview, deadline: float) -> None:
        offset = min(len(self._unread), len(buffer))
        buffer[:offset], self._unread = self._unread[:offset], self._unread[offset:]
        flags = 0 if self._is_tls else socket.MSG_WAITALL
        while offset < len(buffer):
            offset += self._call_socket(deadline, self._socket.recv_into, buffer[offset:], 0, flags)

    def _call_socket(self, deadline: float, method: Callable[..., int], *arguments: object) -> int:
        """Returns the positive byte count that method has transferred."""
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if self._is_tls:
                self._socket.settimeout(remaining_seconds)
            try:
                byte_count = method(*arguments)
            except BlockingIOError:  # _DEADLINE_CHECK_INTERVAL has elapsed
                continue
            if not byte_count:
                raise ConnectionError("the server closed the connection")
            return byte_count
        raise TimeoutError("the pipeline's deadline has passed")


class ConnectionPool:
    """Holds at most one connection per server and concurrent caller. It is safe for concurrent use."""

    def __init__(self, open_connection: Callable[[Address], Connection]):
        self._open_connection = open_connection
        self._lock = threading.Lock()
        self._idle_connections: defaultdict[Address, list[Connection]] = defaultdict(list)
        self._active_connections: set[Connection] = set()
        self._generation = 0
        self._is_closed = False

    @contextmanager
    def acquire(self, address: Address) -> Iterator[Connection]:
        """Closes the connection on an exception, since it may have unread replies."""
        with self._lock:
            if self._is_closed:
                raise ConnectionError("the connection pool is closed")
            generation, idle_connections = self._generation, self._idle_connections[address]
            connection = idle_connections.pop() if idle_connections else None
        connection = connection or self._open_connection(address)
        is_reusable = False
        try:
            with self._lock:
                self._active_connections.add(connection)
            yield connection
            is_reusable = True
        finally:
            with self._lock:
                self._active_connections.remove(connection)
                if is_reusable and generation == self._generation:
                    self._idle_connections[address].append(connection)
                else:
                    connection.close()

    def discard_connections(self) -> None:
        """Closes the idle connections now, and the active ones when they are released."""
        with self._lock:
            self._generation += 1
            for connections in self._idle_connections.values():
                while connections:
                    connections.pop().close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in self._active_connections:
                connection.abort()
        self.discard_connections()


def _encode_commands(commands: Iterable[Command]) -> list[bytes | memoryview]:
    buffers: list[bytes | memoryview] = []
    text = bytearray()
    for name, arguments, _ in commands:
        text += b"*%d\r\n" % (1 + len(arguments))
        for argument in name, *arguments:
            if isinstance(argument, str | int):
                encoded = str(argument).encode()
                text += b"$%d\r\n%b\r\n" % (len(encoded), encoded)
            else:
                buffers += bytes(text) + b"$%d\r\n" % sum(map(len, argument)), *argument
                text = bytearray(b"\r\n")
    return [*buffers, bytes(text)]
