"""`python -m shardflow`, which is also how torchrun starts the command line."""

from shardflow.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
