"""The engine thread and all that turns messages into replies."""
