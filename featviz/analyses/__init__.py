"""Functions from a network to typed values. None of them knows a folder."""
