"""The engine pod: the engine's loop in one process, and gRPC in another."""
