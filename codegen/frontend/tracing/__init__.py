"""Runs a model without its weights, and records every operator."""
