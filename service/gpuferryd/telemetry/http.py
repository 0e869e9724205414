"""The metrics port: /metrics, /healthz and /readyz."""

import asyncio
import logging
import socket
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from gpuferryd.config.settings import join_address, split_address

log = logging.getLogger(__name__)

_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = 5


class MetricsServer:
    """Every answer comes from the loop, so a stuck loop fails its probes."""

    def __init__(
        self,
        address: str,
        collector: Collector,
        sick: Callable[[], str],
        unready: Callable[[], str],
    ) -> None:
        """`sick` and `unready` give the reason for which their probe fails, or ""."""
        registry, loop = CollectorRegistry(), asyncio.get_running_loop()
        registry.register(collector)
        ProcessCollector(namespace="gpuferry", registry=registry)
        probes = {"/healthz": sick, "/readyz": unready}

        async def answer(path: str) -> tuple[HTTPStatus, bytes]:
            if path == "/metrics":
                return HTTPStatus.OK, generate_latest(registry)
            if path not in probes:
                return HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n"
            problem = probes[path]()
            status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
            return status, f"{problem or 'ok'}\n".encode()

        class Handler(BaseHTTPRequestHandler):
            """Answers one request."""

            timeout = _SECONDS

            def do_GET(self) -> None:
                asked = asyncio.run_coroutine_threadsafe(answer(self.path.partition("?")[0]), loop)
                status, body = asked.result(_SECONDS)
                self.send_response(status)
                self.send_header("Content-Type", _TEXT)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: object) -> None:
                """Scrapes and probes would drown the log."""

        host, port = split_address(address)

        class Server(ThreadingHTTPServer):
            """Runs on a thread of its own, until the daemon exits."""

            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

            def handle_error(self, request: object, client_address: object) -> None:
                """In the log, since the default writes straight to standard error."""
                log.warning("a request on the metrics port failed: %r", sys.exception())

        try:
            server = Server((host, port), Handler)
        except OSError as error:
            raise OSError(f"metrics: cannot listen on {address}: {error}") from None
        self.url = f"http://{join_address(host, server.server_port)}/metrics"
        # With no poll interval the thread sleeps until a request comes, and ends with the process.
        threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
