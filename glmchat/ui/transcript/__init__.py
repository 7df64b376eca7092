"""The conversation as the reader sees it."""
