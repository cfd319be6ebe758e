"""Opaque parts: other people's pipes and iterables, which can be walked, sharded and seeded but not planned."""
