"""An HTTP proxy on loopback, in a process of its own, that slows a server down, breaks it, and logs every request.

with Proxy(server.endpoint, delay=0.03, bytes_per_second=60e6) as proxy:
    proxy.fail("cut", match="part-3", after=1000)
    ...  # talk to proxy.endpoint
    print(proxy.bytes_sent())
"""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_CONTROL = "/_proxy"
_CHUNK = 512 << 10
_FRAMING = {"connection", "content-length", "expect", "transfer-encoding"}


class Proxy:
    """`delay` is seconds a request, and `bytes_per_second` caps each connection."""

    def __init__(self, upstream, *, delay=0.0, bytes_per_second=None):
        command = [sys.executable, "-I", __file__, urlsplit(upstream).netloc]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._address = self._process.stdout.readline().decode().strip()
        self.endpoint = f"http://{self._address}"
        self.reset(delay=delay, bytes_per_second=bytes_per_second)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def _ask(self, **message):
        with closing(HTTPConnection(self._address, timeout=60)) as connection:
            connection.request("POST", _CONTROL, json.dumps(message))
            return json.load(connection.getresponse())

    def reset(self, *, delay=0.0, bytes_per_second=None):
        """Forget the faults and the log, and set the speed."""
        self._ask(reset={"delay": delay, "bytes_per_second": bytes_per_second})

    def fail(self, kind, *, match="", method="GET", times=1, spare=0, after=0):
        """Spoil `times` requests (None: all) whose path holds `match`, once `spare` of them have passed.

        `kind` is an HTTP status to answer with, or "cut" or "stall": the body breaks off, or hangs, `after` so many
        bytes. Those two pass over bodies that are not longer than that.
        """
        self._ask(
            fault={"kind": kind, "match": match, "method": method, "times": times, "spare": spare, "after": after}
        )

    def requests(self):
        """Dicts of `method`, `path`, `range`, `call` (botocore's id), `fault`, `sent` (of body), `start` and `end`."""
        return self._ask()

    def bytes_sent(self):
        """Of objects' bodies: listings are left out."""
        return sum(request["sent"] for request in self.requests() if "list-type" not in request["path"])

    def round_trips(self):
        """The longest run of finished requests of which each began after the one before had ended."""
        count, reached = 0, 0.0
        for end, start in sorted((each["end"], each["start"]) for each in self.requests() if each["end"]):
            if start >= reached:
                count, reached = count + 1, end
        return count


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.lock = threading.Lock()
        self.speed, self.faults, self.log = {}, [], []

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up when they stop early
            super().handle_error(request, client_address)

    def take_fault(self, method, path, body_bytes=None):
        """A status fault, or given the length of the body, a fault of the body."""
        with self.lock:
            for fault in self.faults:
                fits = isinstance(fault["kind"], int) if body_bytes is None else isinstance(fault["kind"], str)
                if not fits or fault["method"] != method or fault["match"] not in path or fault["times"] == 0:
                    continue
                if body_bytes is not None and body_bytes <= fault["after"]:
                    continue
                if fault["spare"]:
                    fault["spare"] -= 1
                    continue
                fault["times"] = fault["times"] and fault["times"] - 1
                return fault
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.upstream = HTTPConnection(self.server.upstream)
        self.buffer = memoryview(bytearray(_CHUNK))

    def finish(self):
        self.upstream.close()
        super().finish()

    def log_message(self, *_):
        pass

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == _CONTROL:
            return self.control(json.loads(body))
        entry = {"method": self.command, "path": self.path, "range": self.headers["Range"], "fault": None, "sent": 0}
        entry |= {"start": time.monotonic(), "end": None, "call": self.headers["amz-sdk-invocation-id"]}
        self.server.log.append(entry)
        time.sleep(self.server.speed["delay"])
        if fault := self.server.take_fault(self.command, self.path):
            entry["fault"] = fault["kind"]
            self.answer(fault["kind"], [], b"")
        else:
            self.forward(body, entry)
        entry["end"] = time.monotonic()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def control(self, message):
        if "reset" in message:
            self.server.speed, self.server.faults, self.server.log = message["reset"], [], []
        if "fault" in message:
            self.server.faults.append(message["fault"])
        self.answer(200, [], json.dumps([] if message else self.server.log[:]).encode())

    def answer(self, status, headers, body, length=None):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", len(body) if length is None else length)]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def forward(self, body, entry):
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            self.upstream.putheader(name, value)
        self.upstream.endheaders(body)
        response = self.upstream.getresponse()
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in _FRAMING]
        length = response.getheader("Content-Length")
        if length is None or self.command == "HEAD":
            body = response.read()
            entry["sent"] = len(body)
            return self.answer(response.status, headers, body, length)
        fault = self.server.take_fault(self.command, self.path, int(length))
        entry["fault"] = fault and fault["kind"]
        self.answer(response.status, headers, b"", length)
        self.relay(response, fault["after"] if fault else int(length), entry)
        response.close()
        if fault:
            self.close_connection = True
            if fault["kind"] == "stall":
                self.rfile.read(1)  # until the client hangs up

    def relay(self, response, nbytes, entry):
        start, rate = time.monotonic(), self.server.speed["bytes_per_second"]
        while count := response.readinto(self.buffer[: nbytes - entry["sent"]]):
            if rate:
                time.sleep(max(0.0, start + (entry["sent"] + count) / rate - time.monotonic()))
            entry["sent"] += count
            self.wfile.write(self.buffer[:count])


if __name__ == "__main__":
    server = _Server(sys.argv[1])
    print(f"127.0.0.1:{server.server_port}", flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # ends with the process that started it
