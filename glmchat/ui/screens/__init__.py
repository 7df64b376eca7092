"""The chat, and the screens that open over it."""
