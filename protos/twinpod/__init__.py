"""The client of a Twinpod server."""
