"""Losses, augmentation, distillation and the one training loop."""
