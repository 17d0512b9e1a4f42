"""Corruptions and frequency filters: pixels to pixels, knowing nothing of models."""
