"""Loading, saving and resuming an installed model."""
