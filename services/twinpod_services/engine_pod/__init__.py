"""The engine pod: the engine's loop on the main thread, and gRPC on another."""
