"""The versions that a plan records."""

import importlib.metadata

VERSION = "0.1.0"


def versions(*packages: str) -> dict[str, str]:
    """Of this package and of those among these that are installed. A build, such as torch's `+cpu`, is left out."""
    found = {each.name: each.version for name in packages for each in importlib.metadata.distributions(name=name)}
    return {"parallel-codegen": VERSION} | {name: version.partition("+")[0] for name, version in found.items()}
