"""The audit, its record, and comparisons between records."""

from unfooled.evaluation.auditing import audit
from unfooled.evaluation.comparison import Comparison, Difference, compare
from unfooled.evaluation.record import Finding, Point, Report, Stage

__all__ = ["Comparison", "Difference", "Finding", "Point", "Report", "Stage", "audit", "compare"]
