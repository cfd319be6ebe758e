"""Work done on records, a block at a time and with no state between blocks."""
