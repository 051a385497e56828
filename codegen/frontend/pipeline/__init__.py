"""Pipeline parallelism: the layers of a model, what flows between them, and the stages."""
