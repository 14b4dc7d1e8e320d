"""Joins two sockets. As a program, it runs a command that finds the gateway on port 8000."""

import socket
import subprocess
import sys
import threading
from contextlib import suppress


def relay(listener, family, address):
    """Passes each connection on to `address`, until the listener is shut down."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def join(near):
        with near, socket.socket(family) as far:
            far.connect(address)
            back = threading.Thread(target=copy, args=(far, near), daemon=True)
            back.start()
            copy(near, far)
            back.join()

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=join, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


if __name__ == "__main__":
    path, *command = sys.argv[1:]
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not the sandbox"
    relay(socket.create_server(("127.0.0.1", 8000)), socket.AF_UNIX, path)
    sys.exit(subprocess.call(command))
