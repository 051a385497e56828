"""Weights that stay in 8 or 4 bits, and act as the float tensors that they stand for."""
