"""Derives context parallelism."""
