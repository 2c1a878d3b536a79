"""Segmenter and what it is made of: frames in, batches through an engine, masks out."""
