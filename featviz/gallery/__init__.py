"""Static pages over the store. They need no model, no server and no network."""

from featviz.gallery.layers import export_sheets
from featviz.gallery.overview import rebuild, update
from featviz.gallery.pages import check_free

__all__ = ["check_free", "export_sheets", "rebuild", "update"]
