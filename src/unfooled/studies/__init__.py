"""The demo and the papers' experiments, written with the public API."""

from unfooled.reporting.studies import Study
from unfooled.studies.reproducing import reproduce
from unfooled.studies.scales import SCALES, Scale

__all__ = ["SCALES", "Scale", "Study", "reproduce"]
