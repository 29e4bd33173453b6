"""Static pages over the store. They need no model, no server and no network."""

from featviz.gallery.overview import rebuild, update
from featviz.gallery.pages import check_free
from featviz.gallery.sheets import export_sheets

__all__ = ["check_free", "export_sheets", "rebuild", "update"]
