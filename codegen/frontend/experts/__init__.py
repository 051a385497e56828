"""Derives expert parallelism."""
