"""Everything that talks to `torch.distributed`."""
