"""Which layout of a model fits on some ranks, and which is fastest. docs/layouts.md has the method."""
