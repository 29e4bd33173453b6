"""A classifier's mistakes, and its shortcuts."""
