"""The audit, its report, comparisons between reports, and certificates."""

from unfooled.evaluation.auditing import audit
from unfooled.evaluation.certificates import Certificates, certify
from unfooled.evaluation.comparison import ClassChange, Comparison, Difference, compare, regressions
from unfooled.evaluation.paper_table import Evaluation, EvaluationRow, evaluate
from unfooled.evaluation.records import Check, Corruption, Finding, MaskRecord, Part, Point, StageRecord
from unfooled.evaluation.report import Report
from unfooled.evaluation.state import AuditState, Stage

__all__ = ["Check", "Corruption", "Finding", "MaskRecord", "Part", "Point", "Report", "StageRecord", "audit"]
__all__ += ["ClassChange", "Comparison", "Difference", "compare", "regressions"]
__all__ += ["Certificates", "certify"]
__all__ += ["AuditState", "Stage"]
__all__ += ["Evaluation", "EvaluationRow", "evaluate"]
