"""The built-in injections of context parallelism."""

NAMES: tuple[str, ...] = ()
