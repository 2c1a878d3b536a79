"""The inference graph that every pass works on, and capturing it from a network."""
