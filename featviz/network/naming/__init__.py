"""From what a user types to layers: names, class scores, blocks and tokens."""
