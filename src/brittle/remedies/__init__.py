"""Finds what hides a model's gradient, and gives the search a way past it."""
