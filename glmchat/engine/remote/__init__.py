"""An engine behind a URL: any OpenAI-compatible server."""

from glmchat.engine.remote.client import RemoteEngine

__all__ = ["RemoteEngine"]
