"""Keeps every contender on loopback: by its own settings, and inside a network namespace where Linux allows one."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.s3 import ISOLATED_ENVIRONMENT

_QUIET = {
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",  # Daft
    "DAFT_PROGRESS_BAR": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and do not look for an outside address
}
_UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def has_only_loopback() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def enter_namespace() -> None:
    """Starts this command again in a network namespace of its own, if it is in none and may make one."""
    if has_only_loopback() or not shutil.which("unshare"):
        return
    probe = "from benchmarks.isolation import has_only_loopback; assert has_only_loopback()"
    if subprocess.run([*_UNSHARE, sys.executable, "-c", probe], capture_output=True).returncode == 0:
        os.execvp("unshare", [*_UNSHARE, sys.executable, "-m", "benchmarks", *sys.argv[1:]])


def environment(home: Path) -> dict[str, str]:
    """For a contender whose caches and temporary files go under `home`."""
    # Even with its statistics off, Ray asks the cloud metadata addresses where it runs, unless this file tells it.
    (home / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home), **_QUIET, **ISOLATED_ENVIRONMENT}
