"""Closes the connection of a gRPC client.

gRPC's asyncio server has no way to cancel a call. A reply that the client does not read stays in
memory until the connection ends, so this ends it, from below gRPC.
"""

import contextlib
import os
import socket
import stat
import urllib.parse


def disconnect(peer: str, local_port: int) -> None:
    """Shut down the connection from ``peer``, which is written as in ``ipv4:127.0.0.1:50312``."""
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it is closed by now, or has no peer
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as candidate:
                if _ends_of(candidate) == (local_port, host.strip("[]"), int(port)):
                    candidate.shutdown(socket.SHUT_RDWR)


def _ends_of(connection: socket.socket) -> tuple[int, str, int] | None:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host, port, *_ = connection.getpeername()
    return connection.getsockname()[1], host.removeprefix("::ffff:"), port
