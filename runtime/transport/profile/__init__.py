"""What `bench-bw` measures, and what follows from it. See docs/profiles.md.

`records`, `files`, `decisions`, `hardware` and `skew` need no torch.
"""
