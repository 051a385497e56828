"""Compile a frozen parallel plan for a PyTorch model into readable Python."""
