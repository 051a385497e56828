"""What `bench-bw` measures, and what follows from it. Only `agreement` needs torch. See docs/profiles.md."""
