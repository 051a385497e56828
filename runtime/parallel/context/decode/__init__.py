"""Decoding over a KV cache of which each rank keeps its share. See docs/sharded-decoding.md."""
