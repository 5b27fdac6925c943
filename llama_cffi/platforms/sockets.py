"""Socket options whose layout differs between platforms."""

import socket
import struct
import sys


def reset_on_close(connection: socket.socket) -> None:
    """Make `close` send a TCP reset instead of a FIN."""
    linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
