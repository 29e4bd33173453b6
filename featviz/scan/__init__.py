"""One pass over many photos, in memory that does not grow with their number."""
