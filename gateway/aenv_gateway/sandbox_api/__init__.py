"""What the E2B SDKs ask of "envd", the agent in an E2B sandbox: its commands and its files."""

from aenv_gateway.sandbox_api.app import Envd

__all__ = ["Envd"]
