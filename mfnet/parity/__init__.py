"""Budgets, the eager reference, the verdict, and the check of an engine when it loads."""
