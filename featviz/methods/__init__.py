"""How to draw: a method's settings, and the canvases and views that they describe."""

from featviz.methods.method import RECIPE_VERSION, Method, MethodSource, edition, load, names, read

__all__ = ["RECIPE_VERSION", "Method", "MethodSource", "edition", "load", "names", "read"]
