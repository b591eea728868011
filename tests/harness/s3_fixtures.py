"""The fixtures of the tests that use S3. A bucket comes with keys and an endpoint on loopback."""

import os

import pytest

from harness.s3 import Bucket, Line, Minio, Relay


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.close()


@pytest.fixture
def relay(minio):
    relay = Relay(minio.port)
    yield relay
    relay.close()


@pytest.fixture
def no_settings_of_the_user(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def bucket(minio, no_settings_of_the_user):
    return Bucket(minio, minio.port)


@pytest.fixture
def relayed(minio, relay, no_settings_of_the_user):
    """A bucket that Mayfly reaches through the relay."""
    return Bucket(minio, relay.port)


@pytest.fixture
def line(minio):
    line = Line(minio.port)
    yield line
    line.close()


@pytest.fixture
def distant(minio, line, no_settings_of_the_user):
    """A bucket that Mayfly reaches over the line."""
    return Bucket(minio, line.port)
