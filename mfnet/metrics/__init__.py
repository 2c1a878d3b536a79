"""The scores of the field, and the parity verdict built on them."""
