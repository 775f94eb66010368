"""Serve a model: a chat page, and an OpenAI-compatible API."""

import argparse
import contextlib
import os
import socket
from collections.abc import Mapping

from nanochat.cli.flags import add_model_arguments, whole_number
from nanochat.config import Execution, Sampling, read_fields
from nanochat.errors import UserError
from nanochat.tracking.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but loopback needs NANOCHAT_API_KEY (default: 127.0.0.1)"
    )
    parser.add_argument("--port", type=whole_number, default=8000, metavar="N", help="(default: 8000)")
    parser.add_argument("--allowed-host", action="append", default=[], metavar="NAME", help="a DNS name to answer to")
    parser.add_argument(
        "--queue", type=whole_number, default=16, metavar="N", help="requests answered at once (default: 16)"
    )


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    import uvicorn

    from nanochat.chat.middleware import MAX_BODY_BYTES, AccessControl, is_loopback

    host, key, sampling = arguments.host, os.environ.get("NANOCHAT_API_KEY"), read_fields(Sampling, vars(arguments))
    if not key and (arguments.allowed_host or not is_loopback(host)):
        raise UserError("Others could reach this server. Set NANOCHAT_API_KEY to a long secret first.")
    if arguments.queue < 1:
        raise UserError("--queue must be at least 1.")
    family, address = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, arguments.port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {address}:{arguments.port}: {error}. Change --host or --port.") from error
    # asyncio does this only for its own sockets. Without it, each answer on a kept connection waits for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    from nanochat.chat.server import make_app
    from nanochat.loading import load_engine

    with listener, contextlib.suppress(KeyboardInterrupt):
        engine = load_engine(arguments.model, read_fields(Execution, vars(arguments)))
        context = engine.model.config.context
        terminal.say(f"{engine.name} is at http://{address}:{listener.getsockname()[1]}", "bold")
        terminal.say(f"Limits: {context:,} tokens, {MAX_BODY_BYTES:,} bytes, {arguments.queue} requests.")
        routes = make_app(engine, sampling, lambda: server.should_exit)
        app = AccessControl(routes, key, arguments.allowed_host, arguments.queue)
        config = uvicorn.Config(app, log_level="warning", ws="none", lifespan="off", timeout_graceful_shutdown=2)
        server: uvicorn.Server = uvicorn.Server(config)
        server.run([listener])
    return {}
