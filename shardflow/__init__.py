"""Fast, exact data loading for PyTorch from Parquet and WebDataset shards."""
