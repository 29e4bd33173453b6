"""The one optimization loop, with its planning and batching. Methods reach it as data."""
