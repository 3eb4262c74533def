"""The batched engine's CPU compiler, which fuses a graph's elementwise operators and sums into native loops."""
