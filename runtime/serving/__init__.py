"""Generation on an installed model. See docs/serving.md."""
