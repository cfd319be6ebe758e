"""Times shardflow beside other loaders. Run `python -m benchmarks --help` from the repository root."""
