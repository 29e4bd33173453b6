"""The real photos that drive each unit."""
