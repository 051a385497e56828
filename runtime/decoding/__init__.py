"""The opt-in compiled decode step. See docs/serving.md."""
