"""The two pods and the command line."""
