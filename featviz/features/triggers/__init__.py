"""Small patches that turn photos into a class."""
