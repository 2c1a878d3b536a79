"""Folders and videos through a Segmenter: outputs, resuming, Ray."""
