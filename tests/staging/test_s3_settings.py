"""S3 as the AWS tools are set up. Every endpoint here is on loopback."""

import http.server
import json
import ssl
import threading
from datetime import UTC, datetime, timedelta
from hashlib import sha1

import pytest

from harness import run, wait_until
from harness.files import read, write


@pytest.fixture
def home(tmp_path, no_settings_of_the_user):
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


@pytest.fixture
def answering():
    """Starts servers that give every request one answer. Each returns its URL and its requests."""
    servers = []

    def start(status, headers, body=b""):
        seen = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def answer(self):
                seen.append(self)
                self.send_response_only(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_HEAD = answer

        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        return f"http://127.0.0.1:{server.server_port}", seen

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


# Whatever a fault would send to Amazon ends here, at a closed port.
NO_WAY_OUT = {"HTTPS_PROXY": "http://127.0.0.1:1"}


def fetch(instance, bucket, status=0, **variables):
    bucket.put("object", b"bytes")
    source = f"{bucket.url}/object"
    ended = instance.mayfly("stage-in", source, "in", env=NO_WAY_OUT | variables, status=status)
    assert status or instance.agent(1)(read, "in") == b"bytes"
    return ended.stderr


def keys_of(bucket):
    key_id, secret, _ = bucket.environment.values()
    return f"aws_access_key_id = {key_id}\naws_secret_access_key = {secret}\n"


def endpoint_of(bucket):
    return f"endpoint_url = {bucket.environment['AWS_ENDPOINT_URL']}\n"


def test_an_endpoint_under_services(instance, bucket, home):
    services = f"[services lab]\ns3 =\n  {endpoint_of(bucket)}"
    (home / "config").write_text(f"[profile work]\nservices = lab\n{services}")
    (home / "credentials").write_text(f"[work]\n{keys_of(bucket)}")
    fetch(instance, bucket, AWS_PROFILE="work")
    assert "with the profile wrok" in fetch(instance, bucket, 1, AWS_PROFILE="wrok")


def test_a_role_is_assumed_at_the_profiles_own_server(instance, relayed, relay, home):
    role = "role_arn = arn:aws:iam::123456789012:role/training\nsource_profile = own\n"
    (home / "config").write_text(f"[default]\n{role}{endpoint_of(relayed)}")
    (home / "credentials").write_text(f"[own]\n{keys_of(relayed)}")
    fetch(instance, relayed)
    assert any((it.method, it.target) == ("POST", "/") for it in relay.requests)


def test_single_sign_on(instance, bucket, home, answering):
    key_id, secret, _ = bucket.environment.values()
    later = datetime.now(UTC) + timedelta(hours=1)
    keys = {
        "accessKeyId": key_id,
        "secretAccessKey": secret,
        "expiration": int(later.timestamp()) * 1000,
    }
    portal, seen = answering(200, {}, json.dumps({"roleCredentials": keys}).encode())
    (home / "config").write_text(
        f"[default]\n{endpoint_of(bucket)}"
        "sso_session = lab\nsso_account_id = 1\nsso_role_name = R\n"
        "[sso-session lab]\nsso_region = us-east-1\nsso_start_url = http://127.0.0.1:1\n"
    )
    assert "gives no S3 keys" in fetch(instance, bucket, 1, AWS_ENDPOINT_URL_SSO=portal)
    (home / "sso/cache").mkdir(parents=True)
    token = {"accessToken": "signed-in", "expiresAt": later.strftime("%Y-%m-%dT%H:%M:%SZ")}
    (home / f"sso/cache/{sha1(b'lab').hexdigest()}.json").write_text(json.dumps(token))
    fetch(instance, bucket, AWS_ENDPOINT_URL_SSO=portal)
    assert seen[0].headers["x-amz-sso_bearer_token"] == "signed-in"


def test_a_helper_program_is_asked_again_before_its_keys_expire(up, bucket, home):
    key_id, secret, _ = bucket.environment.values()
    keys = f'"Version": 1, "AccessKeyId": "{key_id}", "SecretAccessKey": "{secret}"'
    (home / "helper").write_text(
        f"""echo >> {home}/runs; echo '{{{keys}, "Expiration": "'$(date -ud +8sec +%FT%TZ)'"}}'"""
    )
    (home / "config").write_text(
        f"[default]\ncredential_process = sh {home}/helper\n{endpoint_of(bucket)}"
    )
    instance = up("--drain", "out", bucket.url, nodes=1, env=NO_WAY_OUT)
    runs = read(home / "runs")

    def has_asked_again():
        instance.shell("mkdir -p out; date +%N > out/file")
        instance.drain()
        return read(home / "runs") != runs

    wait_until(has_asked_again, "a renewal")
    assert bucket.get("file") == instance.agent()(read, "out/file")

    instance.down()

    (home / "helper").write_text("echo the vault is sealed >&2; exit 1")
    assert "the vault is sealed" in fetch(up(), bucket, 1)


def test_the_metadata_service_is_opt_in_for_a_role_too(instance, bucket, home, answering):
    service, seen = answering(404, {})
    role = "role_arn = arn:aws:iam::1:role/r\ncredential_source = Ec2InstanceMetadata\n"
    (home / "config").write_text(f"[default]\n{role}{endpoint_of(bucket)}")
    refusal = fetch(instance, bucket, 1, AWS_EC2_METADATA_SERVICE_ENDPOINT=service)
    assert "AWS_EC2_METADATA_DISABLED" in refusal and not seen


def test_a_certificate_of_the_sites_own(instance, relayed, relay, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"]
    words = ["req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=lab", "-keyout", key]
    run(
        "openssl",
        *words,
        "-out",
        certificate,
        *(it for each in extensions for it in ("-addext", each)),
    )
    relay.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    relay.tls.load_cert_chain(certificate, key)
    variables = relayed.environment | {"AWS_ENDPOINT_URL": f"https://127.0.0.1:{relay.port}"}
    assert "certificate of https://127.0.0.1" in fetch(instance, relayed, 1, **variables)
    assert f"CA bundle {key}" in fetch(instance, relayed, 1, AWS_CA_BUNDLE=key, **variables)
    fetch(instance, relayed, AWS_CA_BUNDLE=certificate, **variables)


def test_the_commands_proxy_is_used(instance, bucket, relay):
    fetch(
        instance,
        bucket,
        http_proxy=f"http://127.0.0.1:{relay.port}",
        NO_PROXY="",
        no_proxy="",
        **bucket.environment,
    )
    assert relay.requests and all(it.target.startswith("http://") for it in relay.requests)


def test_the_right_region_is_named(instance, bucket, answering):
    endpoint, _ = answering(301, {"x-amz-bucket-region": "eu-north-1"})
    variables = bucket.environment | {"AWS_ENDPOINT_URL": endpoint}
    assert 'set AWS_REGION to "eu-north-1"' in fetch(instance, bucket, 1, **variables)


def test_deleting_needs_no_bulk_delete(relayed, relay, up):
    instance = up("--drain", "out", relayed.url, env=relayed.environment)
    for script in ("mkdir out; echo 1 > out/old", "mv out/old out/new"):
        instance.shell(script)
        instance.drain()
    assert relayed.get("old") is None
    assert not any(it.target.endswith(("?delete", "?delete=")) for it in relay.requests)


def test_modes_that_rclone_wrote_are_read(instance, bucket, tmp_path):
    write(tmp_path / "tool", b"#!/bin/sh")
    (tmp_path / "tool").chmod(0o750)
    key_id, secret, endpoint = bucket.environment.values()
    options = ["--s3-provider=Minio", f"--s3-endpoint={endpoint}", f"--s3-access-key-id={key_id}"]
    options += [f"--s3-secret-access-key={secret}", "--config=", "--metadata"]
    run("rclone", "copy", *options, tmp_path / "tool", f":s3:{bucket.name}", env=NO_WAY_OUT)
    instance.mayfly("stage-in", bucket.url, "in", env=bucket.environment)
    assert instance.shell("stat -c %a in/tool") == "750\n"
