"""A real S3 server on loopback, and things to put in front of it that watch and misbehave."""

import collections
import contextlib
import http.client
import http.server
import re
import secrets
import socket
import socketserver
import subprocess
import threading
import time

from harness.commands import clean_environment, run, wait_until
from harness.ports import free_ports

Request = collections.namedtuple("Request", "method target range")


class Minio:
    def __init__(self, directory):
        [self.port] = free_ports(1)
        self._dir = directory
        self._start()

    def change_keys(self):
        """Starts again with the same objects, and knows only a new pair of keys."""
        self.close()
        self._start()

    def _start(self):
        directory = self._dir
        self.key_id, self.secret = f"tests-{secrets.token_hex(4)}", secrets.token_hex(16)
        settings = clean_environment(
            HOME=directory,
            MINIO_ROOT_USER=self.key_id,
            MINIO_ROOT_PASSWORD=self.secret,
            MINIO_BROWSER="off",
            MINIO_UPDATE="off",
            MINIO_CALLHOME_ENABLE="off",
        )
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        self._process = subprocess.Popen([*command, directory / "data"], env=settings)
        try:
            wait_until(lambda: self.request("GET", "", status=None).returncode == 0, "MinIO", 60)
        except BaseException:
            self.close()
            raise

    def request(self, method, path, body=None, **options):
        """Signs and sends one request with curl, which shares no code with Mayfly."""
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{self.key_id}:{self.secret}"]
        words = ["--silent", "--fail-with-body", "--noproxy", "*", "--request", method, *signing]
        words += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        words += [] if body is None else ["--data-binary", "@-"]
        url = f"http://127.0.0.1:{self.port}/{path}"
        return run("curl", *words, url, input=body, text=False, **options)

    def close(self):
        self._process.kill()
        self._process.wait()


class Bucket:
    def __init__(self, minio, port):
        self.name = f"bucket-{secrets.token_hex(4)}"
        self.url = f"s3://{self.name}"
        self._minio = minio
        minio.request("PUT", self.name)
        self._port = port

    @property
    def environment(self):
        return {
            "AWS_ACCESS_KEY_ID": self._minio.key_id,
            "AWS_SECRET_ACCESS_KEY": self._minio.secret,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._port}",
        }

    def write_keys(self, path):
        lines = [f"{name.lower()} = {value}" for name, value in self.environment.items()]
        path.write_text("\n".join(["[default]", *lines]))

    def put(self, key, data):
        self._minio.request("PUT", f"{self.name}/{key}", data)

    def keys(self):
        listing = self._minio.request("GET", f"{self.name}?list-type=2").stdout.decode()
        return re.findall("<Key>(.*?)</Key>", listing)

    def get(self, key):
        answer = self._minio.request("GET", f"{self.name}/{key}", status=None)
        return answer.stdout if answer.returncode == 0 else None


class Relay:
    """Passes requests on. `refuse(request)` may answer 503, and `edit(request, body)` the body."""

    def __init__(self, port):
        self.requests, self.tls = [], None
        self.refuse = lambda request: False
        self.edit = lambda request, body: body
        relay = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def relay_request(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(self.command, self.path, self.headers.get("Range"))
                relay.requests.append(request)
                if relay.refuse(request):
                    return self.answer(503, {}, b"")
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    answer = server.getresponse()
                    body = relay.edit(request, answer.read())
                self.answer(answer.status, dict(answer.headers), body)

            def answer(self, status, headers, body):
                headers.pop("Transfer-Encoding", None)
                if self.command != "HEAD" or "Content-Length" not in headers:
                    headers["Content-Length"] = len(body)
                self.send_response_only(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay_request

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 512

            def get_request(self):
                connection, peer = super().get_request()
                if relay.tls:
                    connection = relay.tls.wrap_socket(connection, server_side=True)
                return connection, peer

        self._server = Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Line:
    """Carries bytes to a port, like a network that can fail.

    While `state` is "down" connections are closed. One that meets the state "silent" is mute
    for good. `bytes_per_second` limits each connection in each direction.
    """

    def __init__(self, port):
        self.state, self.bytes_per_second = "up", None
        self.connections = self.bytes_sent = 0
        line = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                line.connections += 1
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection(("127.0.0.1", port)) as server,
                ):
                    back = threading.Thread(target=line._carry, args=[server, self.request])
                    back.start()
                    line._carry(self.request, server)
                    back.join()

        class Server(socketserver.ThreadingTCPServer):
            request_queue_size = 512
            daemon_threads = True

        self._server = Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()

    def _carry(self, source, sink):
        is_silent = False
        with contextlib.suppress(OSError):
            while (data := source.recv(16384)) and self.state != "down":
                is_silent = is_silent or self.state == "silent"
                if not is_silent:
                    sink.sendall(data)
                    self.bytes_sent += len(data)
                    time.sleep(len(data) / self.bytes_per_second if self.bytes_per_second else 0)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.state = "down"
        self._server.shutdown()
        self._server.server_close()
