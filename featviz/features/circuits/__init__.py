"""What a unit is made of, and what it feeds."""
