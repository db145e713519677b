"""Closes the connections of gRPC clients.

gRPC's asyncio server has no way to cancel a call. A reply that the client does not read stays in
memory until the connection ends, so this ends it, from below gRPC.
"""

import contextlib
import os
import socket
import stat
import urllib.parse


def disconnect(local_port: int, peer: str | None = None) -> None:
    """Shut down the connection from ``peer``, such as ``ipv4:127.0.0.1:50312``, or else all."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # it is closed by now, or has no peer
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as candidate:
                if _is_from(candidate, local_port, peer):
                    candidate.shutdown(socket.SHUT_RDWR)


def _is_from(connection: socket.socket, local_port: int, peer: str | None) -> bool:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    host, port, *_ = connection.getpeername()
    host = host.removeprefix("::ffff:")
    name = f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"
    is_peer = peer is None or urllib.parse.unquote(peer) == name
    return is_peer and connection.getsockname()[1] == local_port
