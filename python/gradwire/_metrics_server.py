"""Serves a rank's metrics. The shards' exporter needs libraries that this package does not link."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

from gradwire import _core
from gradwire.errors import UnavailableError


class MetricsServer:
    def __init__(self, address: str, render: Callable[[], str]) -> None:
        class Handler(BaseHTTPRequestHandler):
            timeout = 5

            def do_GET(self) -> None:
                if urlsplit(self.path).path != "/metrics":
                    self.send_error(HTTPStatus.NOT_FOUND)
                    return
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.end_headers()
                self.wfile.write(render().encode())

            def log_message(self, *_: object) -> None:
                pass

        try:
            parts = urlsplit("//" + address.strip().rpartition("://")[2])
            if not parts.hostname or parts.port is None:
                raise ValueError("it is not host:port")
            host = parts.hostname.replace("*", "0.0.0.0")

            class Server(HTTPServer):
                address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

            self._server = Server((host, parts.port), Handler)
        except (OSError, ValueError) as error:
            raise UnavailableError(
                f"cannot serve metrics on {address!r}: {error}. Give each rank a port of its own"
            ) from None
        # A forked child, such as a DataLoader's worker, must not keep the port.
        self._shield = _core.PortShield(*self._server.socket.getsockname()[:2])
        self.address = f"{parts.netloc.rpartition(':')[0]}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
