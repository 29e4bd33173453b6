"""The folder format, which docs/results.md describes. Only `subjects` and `results` need torch."""

from featviz.store.records import Record
from featviz.store.run import Run, is_own, runs_in

__all__ = ["Record", "Run", "is_own", "runs_in"]
