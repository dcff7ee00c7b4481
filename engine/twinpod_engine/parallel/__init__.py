"""One model on several ranks. Each holds a share of the weights, and all run every step."""
