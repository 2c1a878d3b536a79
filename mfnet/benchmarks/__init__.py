"""Latency, throughput, peers and reports."""
