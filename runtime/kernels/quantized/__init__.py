"""Weights that stay in 8 or 4 bits, and act as the float tensors that they stand for."""

from codegen.runtime.kernels.quantized.operators import linear
from codegen.runtime.kernels.quantized.tensor import Quantized, dequantized

__all__ = ["Quantized", "dequantized", "linear"]
