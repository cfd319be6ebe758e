import os

pytest_plugins = ["tests.support.s3_fixtures"]

# Test processes join one group after another, at which newer torch's flight recorder warns on stderr.
os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
