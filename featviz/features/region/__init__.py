"""Search by a part of one photo."""
