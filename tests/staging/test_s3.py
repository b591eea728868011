"""S3 as a source and a destination, against MinIO."""

import os

import pytest

from harness.files import CHUNK, error_of, names, noise, read, write
from harness.trees import contents, describe, make_files


def test_a_tree_survives_the_round_trip(up, bucket, tmp_path):
    source, large = tmp_path / "source", noise(33 * CHUNK + 3)
    make_files(source, 20, 10)
    for name, data in {"large": large, "empty": b"", " é+%20&<?#* ": b"odd"}.items():
        write(source / name, data)
    (source / "large").chmod(0o750)
    (source / "link").symlink_to("0/0")
    instance = up("--stage-in", source, "data")
    instance.mayfly("stage-out", "data", f"{bucket.url}/run/1/", env=bucket.environment)
    assert bucket.get("run/1/large") == large
    instance.mayfly("stage-in", f"{bucket.url}/run/1", "back", env=bucket.environment)

    def files(found):
        return {name: facts for name, facts in found.items() if not facts[0].startswith("d")}

    assert files(instance.agent(1)(describe, "back")) == files(describe(source))


def test_a_listing_of_several_pages_is_read_to_its_end(up, bucket):
    bucket.put("many/[1-1010]", b"")
    instance = up("--dataset", f"{bucket.url}/many", "data", env=bucket.environment)
    assert instance.agent(1)(names, "data") == sorted(map(str, range(1, 1011)))


def test_one_object_and_the_whole_bucket(up, bucket):
    bucket.put("a/object", b"bytes")
    bucket.put("marked/", b"")
    stage = ["--stage-in", f"{bucket.url}/a/object", "file", "--stage-in", bucket.url, "all"]
    instance = up(*stage, "--stage-out", "file", f"{bucket.url}/copy", env=bucket.environment)
    assert instance.agent()(contents, ".") == {"file": b"bytes", "all/a/object": b"bytes"}
    assert instance.agent()(names, "all") == ["a", "marked"]
    instance.down()
    assert bucket.get("copy") == b"bytes"


def test_a_busy_server_is_asked_again_and_nothing_is_sent_twice(instance, relayed, relay):
    instance.agent()(make_files, "results", 5, 10)
    instance.agent()(write, "results/large", noise(17 * CHUNK))
    relay.refuse = lambda request: relay.requests.count(request) == 1
    instance.mayfly("stage-out", "results", relayed.url, env=relayed.environment)
    assert relayed.get("large") == noise(17 * CHUNK)
    assert len({request for request in relay.requests if "partNumber" in request.target}) == 2

    relay.refuse = lambda request: False
    relay.requests.clear()
    instance.mayfly("stage-out", "results", relayed.url, env=relayed.environment)
    assert [request for request in relay.requests if request.method == "PUT"] == []


def test_keys_that_cannot_be_paths_are_reported(instance, relayed, relay):
    """MinIO refuses to store such keys, which S3 takes, so the relay adds them to the listing."""
    relayed.put("data/good", b"good")
    relayed.put("data/both", b"file")
    prefixes = ("data/../", "data//", "data/both/")
    added = "".join(f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>" for key in prefixes)
    end = b"</ListBucketResult>"
    relay.edit = lambda request, body: (
        body.replace(end, added.encode() + end) if b"<Prefix>data/</Prefix>" in body else body
    )
    source = f"{relayed.url}/data"
    refusal = instance.mayfly("stage-in", source, "in/data", env=relayed.environment, status=1)
    for complaint in ("in/data/..", "empty name", "both a file and a prefix"):
        assert complaint in refusal.stderr
    assert instance.agent()(contents, ".") == {"in/data/good": b"good"}


def test_a_name_that_cannot_be_a_key_is_reported(instance, bucket):
    instance.shell("mkdir results; echo 1 >results/$'new\\nline'; echo 2 >results/plain")
    refusal = instance.mayfly("stage-out", "results", bucket.url, env=bucket.environment, status=1)
    assert "results/new\\nline" in refusal.stderr
    assert bucket.get("plain") == b"2\n"


def test_mistakes_are_refused_by_name(instance, bucket):
    def refusal(*words, **changes):
        return instance.mayfly(*words, env=bucket.environment | changes, status=None).stderr

    assert "no such object or prefix" in refusal("stage-in", f"{bucket.url}/missing", "data")
    assert "NoSuchBucket" in refusal("stage-out", ".", "s3://misspelt/results")
    wrong = refusal("stage-in", bucket.url, "data", AWS_SECRET_ACCESS_KEY="wrong-secret")
    assert "SignatureDoesNotMatch" in wrong and "wrong-secret" not in wrong


def test_credentials_come_from_a_file(up, bucket, tmp_path):
    bucket.put("object", b"bytes")
    bucket.write_keys(tmp_path / "keys")
    instance = up("--s3-credentials", tmp_path / "keys", "--dataset", bucket.url, "data")
    assert instance.agent(1)(read, "data/object") == b"bytes"
    secret = bucket.environment["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in read(path) for path in instance.scratch.rglob("*") if path.is_file())


def test_a_dataset_fetches_only_the_range_that_is_read(up, relayed, relay):
    huge = noise(64 * CHUNK)
    relayed.put("set/train/huge", huge)
    instance = up("--capacity", "16M", "--dataset", relayed.url, "data", env=relayed.environment)
    node = instance.agent(1)
    file = node(os.open, "data/set/train/huge", os.O_RDONLY)
    assert node(os.pread, file, 100, 50 * CHUNK) == huge[50 * CHUNK :][:100]
    fetches = [each for each in relay.requests if each.method == "GET" and "huge" in each.target]
    spans = [each.range.removeprefix("bytes=").split("-") for each in fetches if each.range]
    assert 0 < sum(int(last) + 1 - int(first) for first, last in spans) <= CHUNK
    assert all(each.range or "list-type" in each.target for each in fetches)
    assert node(names, "data/set") == ["train"]

    relayed.put("set/train/huge", noise(64 * CHUNK, seed=1))
    assert node(error_of, os.pread, file, 100, 10 * CHUNK) == "ESTALE"


def test_a_drain_follows_a_rename(up, bucket):
    instance = up("--drain", "ckpt", f"{bucket.url}/run", env=bucket.environment)
    instance.shell("mkdir -p ckpt/tmp; echo weights >ckpt/tmp/model")
    instance.mayfly("drain", "--wait")
    assert bucket.get("run/tmp/model") == b"weights\n"
    instance.shell("mv ckpt/tmp ckpt/step-1")
    instance.mayfly("drain", "--wait")
    assert (bucket.get("run/tmp/model"), bucket.get("run/step-1/model")) == (None, b"weights\n")


@pytest.mark.parametrize("way", ["--stage-in", "--dataset"])
def test_links_lead_to_the_same_bytes_by_way_of_a_bucket(up, bucket, tmp_path, way):
    blobs = {"config": b"{}", "weights": noise(2 * CHUNK + 1)}
    (tmp_path / "hub/snapshot").mkdir(parents=True)
    for name, data in blobs.items():
        write(tmp_path / f"hub/blob-{name}", data)
        (tmp_path / "hub/snapshot" / name).symlink_to(f"../blob-{name}")
    first = up("--stage-in", tmp_path / "hub", "hub")
    first.shell('ln -s "$PWD/hub/snapshot/config" hub/snapshot/latest')
    first.mayfly("stage-out", "hub", f"{bucket.url}/hub", env=bucket.environment)
    both = [way, f"{bucket.url}/hub", "hub", way, f"{bucket.url}/hub/snapshot", "part"]
    node = up(*both, env=bucket.environment).agent(1)
    assert node(contents, "part") == node(contents, "hub/snapshot") == blobs | {"latest": b"{}"}
