"""The parts of `shardflow demo`: text that every Python has, a tiny language model, and its training loop."""
