"""Tables, plots and pages, made from reports and results."""

from unfooled.reporting import wording
from unfooled.reporting.comparisons import (
    comparison_csv,
    comparison_latex,
    comparison_page,
    comparison_table,
    save_comparison,
)
from unfooled.reporting.evaluation_tables import evaluation_csv, evaluation_latex, evaluation_table, save_evaluation
from unfooled.reporting.figures import alignment_plot, glimpse_paths, image_grid, vote_picture
from unfooled.reporting.pages import attack_page, audit_page, render
from unfooled.reporting.tables import attack_table, audit_table, table

__all__ = ["attack_page", "audit_page", "comparison_page", "render"]
__all__ += ["attack_table", "audit_table", "comparison_table", "table", "wording"]
__all__ += ["comparison_csv", "comparison_latex", "save_comparison"]
__all__ += ["evaluation_csv", "evaluation_latex", "evaluation_table", "save_evaluation"]
__all__ += ["alignment_plot", "glimpse_paths", "image_grid", "vote_picture"]
