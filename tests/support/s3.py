"""An S3 server on loopback: MinIO from PATH or `.tools/`, else moto's. `scripts/get-s3-server` installs one."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import s3fs

KEY = "shardflow-test-key"
SECRET = "shardflow-test-secret"
# With these botocore looks for credentials nowhere else, the cloud's metadata service included.
ISOLATED_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
# Stops the server at a line of input, or when the process that started it dies.
_WHILE_STDIN_IS_OPEN = 'exec 3<&0; (read -r _ <&3; kill -9 $$) & exec "$@"'
_TOOLS = Path(__file__).resolve().parents[2] / ".tools"


def storage_options(endpoint):
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}


@dataclass(frozen=True)
class S3Server:
    kind: str
    endpoint: str

    @property
    def options(self):
        return storage_options(self.endpoint)

    def filesystem(self):
        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)


def _find(program):
    folders = [os.environ.get("PATH", ""), str(_TOOLS / "s3/bin"), str(_TOOLS / "moto/bin")]
    return shutil.which(program, path=os.pathsep.join(folders))


def _command(port, folder):
    if minio := _find("minio"):
        return "minio", [minio, "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{folder}/data"]
    if os.environ.get("SHARDFLOW_REQUIRE_REAL_S3") != "1" and (moto := _find("moto_server")):
        return "moto", [moto, "--host", "127.0.0.1", "--port", str(port)]
    raise RuntimeError("no S3 server is installed: run scripts/get-s3-server")


def _is_ready(kind, port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/minio/health/cluster" if kind == "minio" else "/")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def s3_server():
    """A running `S3Server` with no buckets. It and its data are gone afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(prefix="shardflow-s3-") as folder:
        kind, command = _command(port, folder)
        environment = {
            "PATH": os.environ.get("PATH", ""),
            "HOME": folder,
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
        }
        log = Path(folder, "log")
        with log.open("wb") as output:
            process = subprocess.Popen(
                ["sh", "-c", _WHILE_STDIN_IS_OPEN, "sh", *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(kind, port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{kind} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield S3Server(kind, f"http://127.0.0.1:{port}")
        finally:
            process.communicate(b"stop\n")
