"""HTML and CSV reports of a pool, and measures of its realism."""

from lightning_synth.perception.features import DEFAULT_FEATURE_MODEL, FeatureModel, load_feature_model
from lightning_synth.reports.page import write_report
from lightning_synth.reports.similarity import Realism, measure_realism

__all__ = ["DEFAULT_FEATURE_MODEL", "FeatureModel", "Realism", "load_feature_model", "measure_realism", "write_report"]
