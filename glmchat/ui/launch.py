"""What the app is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from glmchat.engine.messages import Responder
from glmchat.options import AppOptions, ClientOptions, ModelOptions, ReplyOptions, ServerOptions


@dataclass
class Launch:
    """The options follow what is chosen in the app."""

    model: ModelOptions = field(default_factory=ModelOptions)
    reply: ReplyOptions = field(default_factory=ReplyOptions)
    client: ClientOptions = field(default_factory=ClientOptions)
    look: AppOptions = field(default_factory=AppOptions)
    server: ServerOptions | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)  # the options really typed
    session: str | None = None
    resume: bool = False
    responder: Responder | None = None  # used in place of loading `model`
