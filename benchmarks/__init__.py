"""Benchmarks of Twinpod, and of the programs that it is compared with."""
