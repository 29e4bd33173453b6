"""Every feature's kinds of record, by the task that stores them."""

import importlib

from featviz.feature_list import FEATURES
from featviz.records.record import KINDS

for _feature in FEATURES:
    importlib.import_module(f"featviz.features.{_feature}.record")

__all__ = ["KINDS"]
