"""Words for units: fitted to their activations on photos, or guessed from their pictures."""
