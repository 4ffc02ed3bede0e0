"""The audit, its report, and comparisons between reports."""

from unfooled.evaluation.auditing import audit
from unfooled.evaluation.comparison import ClassChange, Comparison, Difference, compare, regressions
from unfooled.evaluation.paper_table import Evaluation, EvaluationRow, evaluate
from unfooled.evaluation.records import Check, Corruption, Finding, MaskRecord, Part, Point, StageRecord
from unfooled.evaluation.report import Report
from unfooled.evaluation.state import AuditState, Stage

__all__ = ["Check", "Corruption", "Finding", "MaskRecord", "Part", "Point", "Report", "StageRecord", "audit"]
__all__ += ["ClassChange", "Comparison", "Difference", "compare", "regressions"]
__all__ += ["AuditState", "Stage"]
__all__ += ["Evaluation", "EvaluationRow", "evaluate"]
