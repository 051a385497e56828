"""Differentiable collectives, the generic engine, overlap and the op log."""
