"""A real S3 server on loopback, and a relay in front of it that watches and misbehaves."""

import collections
import contextlib
import http.client
import http.server
import secrets
import socket
import subprocess
import threading

from harness.commands import clean_environment, run, wait_until

Request = collections.namedtuple("Request", "method target range")


class Minio:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self.key_id, self.secret = "tests", secrets.token_hex(16)
        settings = clean_environment(
            HOME=folder,
            MINIO_ROOT_USER=self.key_id,
            MINIO_ROOT_PASSWORD=self.secret,
            MINIO_BROWSER="off",
            MINIO_UPDATE="off",
            MINIO_CALLHOME_ENABLE="off",
        )
        command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        self._process = subprocess.Popen([*command, folder / "data"], env=settings)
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


class Relay:
    """Passes requests on. `refuse(request)` may answer 503, and `edit(request, body)` the body."""

    def __init__(self, port):
        self.requests = []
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

        self._server = Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
