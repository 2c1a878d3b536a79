"""From a PyTorch network to a bundle: rewrites, slimming, precision and the parity check."""
