"""Static pages over the store. They need no model, no server and no network.

The front page leads to a model's page, that to a run's, and that to a layer's. A unit's page opens
over its layer's: the browser builds it, in static/unit_page.js, from each feature's panel.js.
"""

from featviz.gallery.exports import discard_reports, export_sheets, save_page, save_table
from featviz.gallery.layer_data import unit_url
from featviz.gallery.report import report_page
from featviz.gallery.updating import rebuild, update
from featviz.gallery.writing import check_free

__all__ = [
    "check_free",
    "discard_reports",
    "export_sheets",
    "rebuild",
    "report_page",
    "save_page",
    "save_table",
    "unit_url",
    "update",
]
