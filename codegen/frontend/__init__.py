"""The front end: derives a plan from what a model does. See docs/freeze.md."""
