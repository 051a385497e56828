"""Faster ways to compute a layer's matmul."""
