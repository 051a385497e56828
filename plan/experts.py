"""The built-in injections of expert parallelism."""

NAMES: tuple[str, ...] = ()
