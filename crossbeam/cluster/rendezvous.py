"""A TCP barrier at which a job's supervisors wait for each other before training starts."""

import contextlib
import select
import socket
import time
from collections.abc import Callable

CONNECT_TIMEOUT_S = 5
POLL_INTERVAL_S = 0.5


def wait_for_all_hosts(
    coordinator_host: str, port: int, rank: int, host_count: int, should_abort: Callable[[], bool]
) -> bool:
    """Blocks until all `host_count` hosts are waiting at the same time.

    Args:
        coordinator_host: The host name or address of rank 0.
        port: The port on which rank 0 listens.
        rank: This host's rank.
        host_count: The number of hosts, including this one.
        should_abort: Polled while waiting. A true result ends the wait.

    Returns:
        False if the wait was aborted.
    """
    if rank == 0:
        bind_address = coordinator_host if coordinator_host == "127.0.0.1" else ""
        return _serve_barrier((bind_address, port), host_count - 1, should_abort)
    return _join_barrier((coordinator_host, port), should_abort)


def _join_barrier(address: tuple[str, int], should_abort: Callable[[], bool]) -> bool:
    """Connects to rank 0, and waits for the byte that it sends when all hosts are connected."""
    while not should_abort():
        # Errors are retried, since rank 0's name resolves only after its pod is scheduled.
        with (
            contextlib.suppress(OSError),
            socket.create_connection(address, CONNECT_TIMEOUT_S) as connection,
        ):
            while not should_abort():
                readable, _, _ = select.select([connection], [], [], POLL_INTERVAL_S)
                if readable:
                    break
            if not should_abort() and connection.recv(1):
                return True
        time.sleep(POLL_INTERVAL_S)
    return False


def _serve_barrier(
    address: tuple[str, int], peer_count: int, should_abort: Callable[[], bool]
) -> bool:
    """Accepts connections until `peer_count` are open at once, and then sends each one byte."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(address, backlog=peer_count + 1))
        connections: list[socket.socket] = []
        while not should_abort():
            is_complete = len(connections) >= peer_count
            timeout_s = 0 if is_complete else POLL_INTERVAL_S
            readable, _, _ = select.select([server, *connections], [], [], timeout_s)
            if is_complete and not readable:
                for connection in connections:
                    with contextlib.suppress(OSError):
                        connection.send(b"!")
                return True
            for readable_socket in readable:
                if readable_socket is server:
                    connection, _ = server.accept()
                    connections.append(stack.enter_context(connection))
                else:  # Peers send no data, so a readable connection has been closed.
                    connections.remove(readable_socket)
                    readable_socket.close()
    return False
