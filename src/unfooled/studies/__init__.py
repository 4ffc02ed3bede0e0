"""The demo and the papers' experiments, written with the public API."""

from unfooled.studies.reproducing import reproduce
from unfooled.studies.scales import SCALES, Scale

__all__ = ["SCALES", "Scale", "reproduce"]
