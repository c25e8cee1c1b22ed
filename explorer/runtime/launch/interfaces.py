"""The network interface on which ranks listen."""

import contextlib
import socket
import struct
import sys

_SIOCGIFADDR = 0x8915  # Linux: an interface's IPv4 address


def loopback_only() -> dict[str, str]:
    """The environment for ranks that are all on one host."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {} if sys.platform == "win32" else {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}


def towards(host: str, port: int) -> dict[str, str]:
    """The environment for ranks that meet at `host`.

    gloo otherwise listens where its own host's name points, which is often loopback. NCCL picks well by itself.
    """
    if sys.platform != "linux":
        return {}
    import fcntl

    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # this sends nothing, and only picks a route
        own = probe.getsockname()[0]
        for _, name in [] if own.startswith("127.") else socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == own:
                    return {"GLOO_SOCKET_IFNAME": name}
    return {}
