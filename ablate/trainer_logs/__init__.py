"""Reads the logs of other trainers as they wrote them. docs/compare.md lists the kinds."""

from ablate.trainer_logs.log import Log, NoMetricsError
from ablate.trainer_logs.names import SOURCE_NAMES, in_our_names, likely_scores
from ablate.trainer_logs.reading import read_logs

__all__ = ["SOURCE_NAMES", "Log", "NoMetricsError", "in_our_names", "likely_scores", "read_logs"]
