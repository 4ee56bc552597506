"""Requests to a real S3 server, through a proxy that injects faults."""

import os
import traceback

import pytest

from launcher.core import bucket
from launcher.core.errors import InputError, TransientError
from launcher.recipe.load import load_recipe
from tests.support.bucket import SECRET


def test_listings_go_beyond_a_page_and_end_at_a_slash(s3):
    names = [f"{number:04d}" for number in range(1010)]
    bucket.in_parallel(lambda name: bucket.write(f"{s3.url}/a/{name}/é x", b""), names)
    bucket.write(f"{s3.url}/ab/other", b"")
    assert [each.url for each in bucket.objects(f"{s3.url}/a")] == [f"{s3.url}/a/{n}/é x" for n in names]
    assert bucket.children(f"{s3.url}/a/") == (names, [])


@pytest.mark.parametrize(
    "fault", [(503, "SlowDown"), (500, "InternalError"), "cut", "cut after", "cut halfway"]
)
def test_a_large_file_goes_up_and_down_through_passing_faults(s3, tmp_path, fault):
    (source := tmp_path / "a").write_bytes(content := os.urandom(bucket.PART_BYTES + 1000))
    hit = set()

    def first_try_fails(request):
        # MinIO cannot repeat the request that completes an upload. The uploader then starts again.
        key = (request.method, request.query, request.headers.get("range", "").partition("-")[2])
        if key not in hit and (
            request.method == "GET" or (request.method == "PUT" and fault != "cut halfway")
        ):
            hit.add(key)
            return fault
        return None

    s3.fault = first_try_fails
    bucket.upload(source, url := f"{s3.url}/a")
    bucket.download(bucket.stat(url), tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == content and len(hit) >= 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize(
    ("fault", "variables", "kind", "cause"),
    [
        ((503, "SlowDown"), {}, TransientError, "throttling"),
        ((500, "InternalError"), {}, TransientError, "server has failed (HTTP 500, InternalError)"),
        ((400, "ExpiredToken"), {}, TransientError, "credentials have expired"),
        ("cut", {}, TransientError, "refused or cut"),
        ((404, "NoSuchBucket"), {}, InputError, "no such bucket"),
        (None, {"AWS_SECRET_ACCESS_KEY": "another"}, InputError, "denied (HTTP 403, SignatureDoesNotMatch)"),
        (None, {"AWS_ALLOW_HTTP": "false"}, InputError, "AWS_ALLOW_HTTP=true"),
        (None, {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, InputError, "begins with https://"),
    ],
)
def test_a_failure_is_named_without_the_servers_answer(s3, monkeypatch, fault, variables, kind, cause):
    monkeypatch.setattr(bucket, "RETRIES", 0)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    s3.fault = lambda request: fault
    for request in (bucket.read, bucket.children, lambda url: bucket.write(url, b"")):
        with pytest.raises(kind) as caught:
            request(f"{s3.url}/a")
        assert cause in str(caught.value) and type(caught.value) is kind
        assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "url", ["runs/7b", "s3:/b/run", "s3://b/a//c", "s3://key:hunter2@b/run", "az://c/run?sv=1&sig=hunter2"]
)
def test_a_recipe_takes_only_a_plain_url(url):
    with pytest.raises(InputError, match=r"checkpoint\.remote") as caught:
        load_recipe("tiny", [f"checkpoint.remote={url}"])
    assert "hunter2" not in str(caught.value)
    assert load_recipe("tiny", ["checkpoint.remote=gs://b/run/"]).recipe.checkpoint.remote == "gs://b/run"
