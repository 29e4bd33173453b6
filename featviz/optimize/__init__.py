"""Draw units. Read loop.py and step.py first: the other files prepare, wrap or judge those."""
