"""Derives tensor parallelism."""
