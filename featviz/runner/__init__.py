"""Runs any task: what it needs first, shards, resuming, progress, storing and the gallery."""
