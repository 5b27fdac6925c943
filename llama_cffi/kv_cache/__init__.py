"""The KV cache: its bookkeeping, the prefix cache and its storage tiers."""
