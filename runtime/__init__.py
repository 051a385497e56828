"""What runs on the ranks: install, collectives, transports and checkpoints."""
