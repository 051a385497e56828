"""Loading a checkpoint, of which each rank reads only its own shards."""
