"""Argument parsing and printing. Heavy modules load inside the command that needs them."""
