"""What a training loop needs: clipping, optimizers, replica checks and randomness."""
