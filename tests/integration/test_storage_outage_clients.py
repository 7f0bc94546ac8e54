"""An outage that outlasts a bucket client's retries exits with status 75. A denial exits with 2."""

import http.server
import threading

import pytest
import tensorstore
from support.processes import find_free_port, run_command
from support.tiny_configs import build_toy_train_args

import crossbeam
from crossbeam.storage import paths

pytestmark = pytest.mark.isolated


@pytest.fixture
def endpoint(request, monkeypatch):
    """A loopback URL that answers with the HTTP status `request.param`. With None, nothing listens."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def send_status(self):
            self.send_response(request.param)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD = do_POST = do_PUT = send_status

        def log_message(self, *_):
            pass

    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    environment = {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "crossbeam",
        "AWS_SECRET_ACCESS_KEY": "for-tests-only",
        "AWS_MAX_ATTEMPTS": "1",
        "FSSPEC_S3": '{"config_kwargs": {"retries": {"max_attempts": 0}}}',
        "STORAGE_EMULATOR_HOST": url,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if request.param is None:
        yield url
        return
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield url
        server.shutdown()


@pytest.mark.parametrize(
    ("endpoint", "expected_status"), [(503, 75), (403, 2)], indirect=["endpoint"]
)
def test_train_exit_status_distinguishes_outage_from_denial(endpoint, tmp_path, expected_status):
    args = build_toy_train_args(tmp_path)
    _, stderr = run_command(*args, "--workdir=s3://bucket/run", status=expected_status)
    assert "can't reach s3://bucket/run" in stderr
    assert len(stderr.splitlines()) == 1


def read_with_tensorstore(endpoint):
    retries = {"max_retries": 1, "initial_delay": "1ms", "max_delay": "1ms"}
    spec = {"driver": "s3", "bucket": "bucket", "endpoint": endpoint, "aws_region": "us-east-1"}
    store = tensorstore.KvStore.open(spec | {"context": {"s3_request_retries": retries}}).result()
    store.read("key").result()


def read_with_gcsfs(endpoint):
    import gcsfs

    async def skip_sleep(_):
        pass

    filesystem = gcsfs.core.GCSFileSystem(token="anon", endpoint_url=endpoint)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcsfs.retry.asyncio, "sleep", skip_sleep)
        filesystem.cat_file("bucket/key")


def read_with_cloud_storage(_):
    from google.cloud import storage

    blob = storage.Client(project=None).bucket("bucket").blob("lock")
    blob.reload(retry=storage.retry.DEFAULT_RETRY.with_timeout(0.01))


def acquire_s3_lease(_):
    from crossbeam.storage import lease, versioned_objects

    versioned_objects.get_s3_client.cache_clear()  # A cached client has another test's endpoint.
    try:
        with lease.Lease("s3://bucket/lock"):
            pass
    finally:
        versioned_objects.get_s3_client.cache_clear()


@pytest.mark.parametrize(
    "access_bucket",
    [read_with_tensorstore, read_with_gcsfs, read_with_cloud_storage, acquire_s3_lease],
)
@pytest.mark.parametrize(
    ("endpoint", "expected_status"),
    [(503, 75), (500, 75), (403, 2), (None, 75)],
    indirect=["endpoint"],
)
def test_client_exception_is_classified(endpoint, access_bucket, expected_status):
    with (
        pytest.raises(crossbeam.Error) as raised,
        paths.translate_storage_errors("s3://bucket/run"),
    ):
        access_bucket(endpoint)
    assert raised.value.status == expected_status, repr(raised.value.__cause__)
