"""Words for units."""
