"""An OpenAI-compatible server for a sharded model."""

import importlib

from oslo import extras
from oslo.imports import importing_libraries
from oslo.progress import announce
from oslo.serving.config import DeployConfig

__all__ = ["DeployConfig", "serve"]


def serve(config: DeployConfig) -> None:
    """Loads the model in background workers and answers requests, until SIGTERM or Ctrl-C.

    Args:
        config: the model, its layout and the server's settings.
    """
    extras.require("serve", "The server", "fastapi", "uvicorn", "prometheus_client", "llguidance")
    announce(f"Loading {config.model}")
    with importing_libraries():
        server = importlib.import_module("oslo.serving.server")
    server.run(config)
