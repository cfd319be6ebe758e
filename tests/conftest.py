import multiprocessing
import os

pytest_plugins = ["tests.support.s3_fixtures"]

# Test processes join one group after another, at which torch's flight recorder warns on stderr.
os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
# The tests give torch's DataLoader local functions, which the default start method cannot pass on.
multiprocessing.set_start_method("fork", force=True)
