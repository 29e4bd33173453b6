"""Learn a model's layers, and the meaning of their axes, by running it."""
