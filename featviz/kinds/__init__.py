"""The kinds of result, one in each module: its typed value, its record, and what pages make of it.

Nothing here imports torch, so the gallery starts quickly. docs/results.md defines each field. A
field that is added later needs a default, so that stored records stay valid.
"""

import importlib
import pkgutil

from featviz.kinds.record import KINDS, Record

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["KINDS", "Record"]
