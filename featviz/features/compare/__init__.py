"""How two networks' channels differ."""
