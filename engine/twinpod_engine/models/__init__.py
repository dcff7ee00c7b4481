"""The architectures. `registry` lists them without importing them."""
