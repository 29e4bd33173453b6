"""What stored results have in common. Nothing here imports torch, so the gallery starts quickly.

docs/results.md defines each field. A field that is added later needs a default, so that stored
records stay valid.
"""
