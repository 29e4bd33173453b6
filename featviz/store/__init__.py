"""The folder format, which docs/results.md describes. `run`, `files` and `turns` need no torch."""

from featviz.store.run import Run, is_own, runs_in

__all__ = ["Run", "is_own", "runs_in"]
