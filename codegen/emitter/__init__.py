"""From a plan to the text of its generated folder. Nothing here imports torch, or anything that a plan names."""

from codegen.emitter.program import render
from codegen.emitter.source import resolve_classes
from codegen.emitter.writer import write

__all__ = ["render", "resolve_classes", "write"]
