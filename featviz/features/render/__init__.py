"""Pictures of units, drawn into a gallery."""
