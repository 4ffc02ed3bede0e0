"""Tables, plots and pages, made from reports and results."""

from unfooled.reporting import wording
from unfooled.reporting.alignment import alignment_plot
from unfooled.reporting.figures import image_grid
from unfooled.reporting.glimpses import glimpse_paths
from unfooled.reporting.pages import attack_page, audit_page, comparison_page, render
from unfooled.reporting.tables import attack_table, audit_table, comparison_table, table
from unfooled.reporting.votes import vote_picture

__all__ = [
    "alignment_plot",
    "attack_page",
    "attack_table",
    "audit_page",
    "audit_table",
    "comparison_page",
    "comparison_table",
    "glimpse_paths",
    "image_grid",
    "render",
    "table",
    "vote_picture",
    "wording",
]
