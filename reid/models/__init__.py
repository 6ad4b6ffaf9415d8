"""Backbones, heads and other network modules."""

from reid.models.backbone import Backbone
from reid.models.heads import GeneralisedMean, classifier, neck

__all__ = ["Backbone", "GeneralisedMean", "classifier", "neck"]
