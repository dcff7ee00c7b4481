"""Decides what each step computes. Plain Python: no tensor, no torch."""
