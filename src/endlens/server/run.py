"""Listening, and draining on a signal."""

import asyncio
import ipaddress
import logging
import os
import signal
import socket
from contextvars import Context

import uvicorn

from endlens.errors import InputError, ResourceError
from endlens.server.app import create_app
from endlens.server.settings import Settings
from endlens.server.station import LoadGuard, Station

log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # past the 60 for which load balancers keep an idle connection


def run(load_guard: LoadGuard, settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in progress and return."""
    if hasattr(signal, "SIGHUP"):  # until there is a guard to reload
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with _bound(settings) as listener:  # first, since a model can take minutes to load
        app = create_app(load_guard, settings)
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,  # it would hold the sender's path and query
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.drain_seconds,
        )
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, which would end in a failure code.
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, server.handle_exit)
        listener.listen(config.backlog)
        # An empty context draws no progress bars.
        Context().run(asyncio.run, _serve(server, listener, app.state.station))


async def _serve(server: uvicorn.Server, listener: socket.socket, station: Station) -> None:
    loop = asyncio.get_running_loop()
    if hasattr(signal, "SIGHUP"):
        loop.add_signal_handler(signal.SIGHUP, lambda: loop.create_task(station.reload()))
    host, port = listener.getsockname()[:2]
    log.info("Listening on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    await server.serve([listener])


def _bound(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        raise InputError(f"--host {settings.host!r} is not a known address.") from None
    family, kind, protocol, _, address = min(found, key=lambda item: item[0])  # IPv4 first
    if not settings.api_key and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(
            f"Other machines can reach {settings.host}, so it needs an API key. "
            "Set ENDLENS_API_KEY, or pass --api-key."
        )
    listener = socket.socket(family, kind, protocol)
    if os.name == "posix":  # on Windows it would let a second server share the port
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise ResourceError(
            f"Can't listen on {settings.host}, port {settings.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None
    return listener
