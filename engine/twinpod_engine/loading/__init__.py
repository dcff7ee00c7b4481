"""Turns a checkpoint folder into a model."""
