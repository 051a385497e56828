"""Run a plan on local ranks and compare it with one process. See docs/verify.md."""

from codegen.check.verify.report import Report
from codegen.check.verify.run import verify

__all__ = ["Report", "verify"]
