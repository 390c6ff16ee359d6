"""Where the other ranks can reach this one."""

import contextlib
import os
import socket
import struct

LOOPBACK = "127.0.0.1"
_ADDRESS_OF_INTERFACE = 0x8915  # SIOCGIFADDR


def network() -> str:
    """Equal for the processes that share a loopback interface."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    return socket.gethostname()


def own() -> str:
    """As Gloo chooses it: that of the first interface in GLOO_SOCKET_IFNAME, or else of the host's name."""
    if not (interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
        return socket.gethostbyname(socket.gethostname())
    import fcntl

    with socket.socket() as any_socket:
        request = struct.pack("256s", interface.encode())
        return socket.inet_ntoa(fcntl.ioctl(any_socket, _ADDRESS_OF_INTERFACE, request)[20:24])


def listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), backlog=socket.SOMAXCONN)
