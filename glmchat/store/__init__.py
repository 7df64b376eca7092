"""Conversations and their KV on disk."""
