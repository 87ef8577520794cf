"""Calls of one object's methods from other processes, over TCP. Only who has its key is heard."""

import contextlib
import dataclasses
import secrets
import socket
import threading
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from .errors import TimedOutError, UnavailableError


@dataclasses.dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: bytes = dataclasses.field(repr=False)


def serve(served: object, lock: threading.Lock, host: str) -> Address:
    """Answers for as long as this process lives. Each call holds the lock."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    address = Address(host, listener.getsockname()[1], secrets.token_bytes(32))

    def answer(peer: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError, AuthenticationError), _wrap(peer) as line:
            deliver_challenge(line, address.key)
            while True:
                method, arguments = line.recv()
                outcome: tuple[Any, Exception | None]
                try:
                    with lock:
                        outcome = getattr(served, method)(*arguments), None
                except Exception as error:
                    outcome = None, error
                line.send(outcome)

    def accept() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return address


def _wrap(peer: socket.socket) -> Connection:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    peer.setblocking(True)
    return Connection(peer.detach())


class Line:
    """Any threads may call at once. `who` names the other end in errors."""

    def __init__(self, address: Address, who: str, timeout: float) -> None:
        self._address, self._who, self._timeout = address, who, timeout
        self._idle: list[Connection] = []

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            line = self._take()
            line.send((method, arguments))
            result, error = self._await(line).recv()
        except TimeoutError:
            problem = f"there was no answer within {self._timeout} s from {self._who}"
            raise TimedOutError(f"{problem}. Check the host {self._address.host}") from None
        except (OSError, EOFError) as cause:
            raise UnavailableError(
                f"cannot reach {self._who}: {cause!r}. Check that it runs"
            ) from None
        self._idle.append(line)
        if error is not None:
            raise error
        return result

    def _take(self) -> Connection:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        host, port, key = dataclasses.astuple(self._address)
        line = _wrap(socket.create_connection((host, port), self._timeout))
        answer_challenge(self._await(line), key)
        return line

    def _await(self, line: Connection) -> Connection:
        if not line.poll(self._timeout):
            raise TimeoutError
        return line
