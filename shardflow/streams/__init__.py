"""Streams: one share's records as a pure function of seed and epoch, readable from any cursor."""
