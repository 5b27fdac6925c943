"""The engine: one loop that batches every generation request of a model."""
