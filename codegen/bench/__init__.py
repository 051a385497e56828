"""The measurements of `bench-bw`. See docs/profiles.md."""
