"""The plan: its records, its file, and all that follows from it without a model or a mesh."""

from codegen.plan.files import load, save
from codegen.plan.forms import classify_boundary_form
from codegen.plan.records import Plan

__all__ = ["Plan", "classify_boundary_form", "load", "save"]
