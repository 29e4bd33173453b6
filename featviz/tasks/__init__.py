"""The runner, and one module for each task whose results are stored."""
