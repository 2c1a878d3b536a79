"""Lossy changes that need no labels, and what each would cost in time and in accuracy."""
