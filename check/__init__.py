"""The preflight, which needs no torch, and `verify` and `trace`, which do."""
