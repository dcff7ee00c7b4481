"""Carries out plans on the device."""
