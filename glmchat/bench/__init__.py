"""Benchmarks, and the full-size rehearsal."""
