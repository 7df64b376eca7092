"""The engine made visible."""
