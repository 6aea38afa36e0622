"""A slow link on loopback."""

import contextlib
import queue
import socket
import threading
import time


class Proxy:
    """Takes bytes as fast as they come, and passes on `rate` a second of each connection.

    Each read of up to 4 kB is held for `delay` seconds more. It closes a connection at once if
    nothing listens at `target`.
    """

    def __init__(self, target, rate=1e9, delay=0):
        self.connections = 0
        self._target, self.rate, self._delay = endpoint(target), rate, delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close(self._sockets)

    def cut(self):
        """Ends the connections that it has, with whatever is on its way."""
        self._close([self._sockets.pop(1) for _ in self._sockets[1:]])

    @staticmethod
    def _close(sockets):
        for each in sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _start(work, *arguments):
        def run():
            with contextlib.suppress(OSError):
                work(*arguments)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            self.connections += 1
            try:
                far = socket.create_connection(self._target)
            except ConnectionRefusedError:
                near.close()
                continue
            self._sockets += [near, far]
            for source, sink in ((near, far), (far, near)):
                chunks = queue.SimpleQueue()
                self._start(self._take, source, chunks)
                self._start(self._give, sink, chunks)

    @staticmethod
    def _take(source, chunks):
        try:
            while chunk := source.recv(4096):
                chunks.put(chunk)
        finally:
            chunks.put(b"")

    def _give(self, sink, chunks):
        while chunk := chunks.get():
            time.sleep(self._delay + len(chunk) / self.rate)
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_RDWR)


def endpoint(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)
