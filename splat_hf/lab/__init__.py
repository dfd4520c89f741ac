"""Benchmarks, probes and studies. The product never imports them."""
