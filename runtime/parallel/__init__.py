"""One package for each kind of parallelism."""
