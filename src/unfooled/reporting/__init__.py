"""Tables, plots and pages, made from reports and results."""

from unfooled.reporting import wording
from unfooled.reporting.alignment import alignment_plot
from unfooled.reporting.figures import image_grid
from unfooled.reporting.glimpses import glimpse_paths
from unfooled.reporting.pages import attack_page, audit_page, comparison_page, render
from unfooled.reporting.tables import attack_table, audit_table, comparison_table, table
from unfooled.reporting.votes import vote_picture

__all__ = ["attack_page", "audit_page", "comparison_page", "render"]
__all__ += ["attack_table", "audit_table", "comparison_table", "table", "wording"]
__all__ += ["alignment_plot", "glimpse_paths", "image_grid", "vote_picture"]
