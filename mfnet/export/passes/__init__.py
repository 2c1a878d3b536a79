"""Passes that leave the logits as they are: rewrites, padding, lowering and FP16."""
