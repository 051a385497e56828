"""Schedules that merge the ranks' parts of decode attention. See docs/sharded-decoding.md."""

from codegen.plan.schedules.checker import Program, check
from codegen.plan.schedules.kinds import KINDS, default_kind, schedule_of
from codegen.plan.schedules.records import KEYWORD, Schedule, ScheduleError

__all__ = ["KEYWORD", "KINDS", "Program", "Schedule", "ScheduleError", "check", "default_kind", "schedule_of"]
