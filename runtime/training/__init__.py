"""What a training loop does to an installed model."""
