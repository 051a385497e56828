"""What a plan does, for a person to read: as a report, a terminal table or a page."""

from codegen.check.explain.page import render_page
from codegen.check.explain.report import Report, build_report
from codegen.check.explain.table import print_report

__all__ = ["Report", "build_report", "print_report", "render_page"]
