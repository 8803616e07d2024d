"""An S3 server on a thread of the test, on loopback, whose every request the test may watch, delay or fail."""

import logging
import os
import threading
import uuid
from contextlib import contextmanager

import pytest

KEY = "dummy-key"
SECRET = "dummy-secret"
_UNAVAILABLE = b"<Error><Code>ServiceUnavailable</Code><Message>Down for the test</Message></Error>"


class S3Server:
    """`before` and `after` get each request. If one returns True, the client is answered with 503."""

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.before = self.after = None
        self._moto = create_backend_app("s3")
        self._one_at_a_time = threading.Lock()  # moto checks a condition and then writes, in two steps
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.address = f"127.0.0.1:{self._server.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def _answer(self, environ, start_response):
        from werkzeug.test import run_wsgi_app
        from werkzeug.wrappers import Request, Response

        request = Request(environ, populate_request=False)
        if not (self.before and self.before(request)):
            with self._one_at_a_time:
                answer = Response(*run_wsgi_app(self._moto, environ, buffered=True))
            if not (self.after and self.after(request)):
                return answer(environ, start_response)
        return Response(_UNAVAILABLE, 503, content_type="application/xml")(environ, start_response)

    def new_bucket(self):
        self.before = self.after = None
        self.bucket = f"test-{uuid.uuid4().hex[:8]}"
        self.client.create_bucket(Bucket=self.bucket)
        return f"s3://{self.bucket}"

    def objects(self, prefix=""):
        found = self.client.list_objects_v2(Bucket=self.bucket, Prefix=prefix).get("Contents", [])
        return [entry["Key"] for entry in found]

    def read(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def unfinished_uploads(self):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])]


@contextmanager
def s3_server():
    """While it runs, the environment leads every S3 client to it alone."""
    pytest.importorskip("moto")
    import boto3

    server = S3Server()
    thread = threading.Thread(target=server._server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True)
    thread.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.client = boto3.Session().client("s3", endpoint_url=f"http://{server.address}")
        try:
            yield server
        finally:
            server._server.shutdown()
            server._server.server_close()
