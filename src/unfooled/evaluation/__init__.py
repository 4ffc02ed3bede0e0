"""The audit, its record, and comparisons between records."""

from unfooled.evaluation.auditing import audit
from unfooled.evaluation.comparison import Comparison, Difference, compare
from unfooled.evaluation.report import Check, Finding, Point, Report, Stage

__all__ = ["Check", "Comparison", "Difference", "Finding", "Point", "Report", "Stage", "audit", "compare"]
