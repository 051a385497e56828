"""Runs a model outside a user's job: on local or simulated ranks, with example inputs, beside one process."""
