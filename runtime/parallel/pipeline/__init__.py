"""Pipeline parallelism: every rank runs the code between layers, and each layer runs on its stage alone."""
