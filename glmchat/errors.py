"""Errors that a user can mend."""


class GlmchatError(Exception):
    """Its message names the cause and the cure, and is shown without a traceback."""


class ContextFullError(GlmchatError):
    """The tokens do not fit in the context, or their KV does not fit in memory."""
