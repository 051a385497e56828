"""Derives sequence parallelism."""
