"""`qmtl serve`."""

import argparse
import ipaddress
import socket

from qmtl import console, load
from qmtl.cli import importing
from qmtl.cli.predict import add_model_options, moved_encoders
from qmtl.errors import UserError, extra


def serve_command(arguments: list[str]) -> None:
    description = "Answer POST /predict over HTTP. GET /health is a health check, and GET /openapi.json the schema."
    parser = argparse.ArgumentParser("qmtl serve", description=description)
    add_model_options(parser)
    parser.add_argument("--device", help="cpu or cuda; by default a GPU if there is one")
    parser.add_argument("--host", default="127.0.0.1", help="by default only this machine can connect")
    parser.add_argument("--port", type=int, default=8000, help="8000 by default; with 0, any free one")
    options = parser.parse_args(arguments)
    with importing():
        with extra("serve"):
            import uvicorn

            from qmtl.inference.server import application

        predictor = load(options.model, options.device, moved_encoders(options))
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {options.host}, port {options.port}: {error}") from error
    with listener:
        address, port = listener.getsockname()[:2]
        name, local = f"[{address}]" if ":" in address else address, ipaddress.ip_address(address).is_loopback
        # A web page could otherwise reach a local server, under a name of its own that leads to this machine.
        app = application(predictor, [name, "localhost"] if local else ["*"])
        console.say(f"Serving on http://{name}:{port}" + ("" if local else ", to anyone who can reach it"))
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
