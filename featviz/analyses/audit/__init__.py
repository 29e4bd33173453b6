"""The audit: where a classifier is wrong, what it relies on, and what removing that does."""
