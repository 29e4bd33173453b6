"""Not named `accelerate`: a model in `tests/` puts this folder on the path, before that package."""
