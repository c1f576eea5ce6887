"""Servers of S3's protocol on loopback, and a proxy that checks signatures and injects faults."""

import contextlib
import hashlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.credentials
import botocore.exceptions

from copies_support import free_ports, poll

KEY_ID, SECRET, REGION = "AKIATESTKEY", "se/cret+of:the=test", "us-east-1"


def environment(endpoint):
    """The variables that reach `endpoint`, and keep every AWS library off any other address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }


def _seaweedfs(root, port):
    keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (root / "s3.json").write_text(json.dumps({"identities": [identity]}))
    return [
        *("weed", "server", f"-dir={root}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=500"),
        *("-s3", f"-s3.port={port}", f"-s3.config={root}/s3.json"),
    ]


@contextlib.contextmanager
def s3_server(kind, root):
    """Yields its endpoint and a boto3 client. SeaweedFS needs a network that has only loopback."""
    port = free_ports(1, "127.0.0.1")[0] if kind == "moto" else 8333
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    endpoint = f"http://127.0.0.1:{port}"
    client = boto3.client(
        "s3",
        REGION,
        endpoint_url=endpoint,
        aws_access_key_id=KEY_ID,
        aws_secret_access_key=SECRET,
        config=botocore.config.Config(proxies={}, retries={"max_attempts": 0}),
    )

    def takes_objects():
        with contextlib.suppress(botocore.exceptions.BotoCoreError, client.exceptions.ClientError):
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="bucket")
            return client.put_object(Bucket="bucket", Key="probe", Body=bytes(1 << 20))

    with subprocess.Popen(
        moto if kind == "moto" else _seaweedfs(root, port),
        # With short pages, even a small save's list has several.
        env=os.environ | environment(endpoint) | {"MOTO_S3_DEFAULT_MAX_KEYS": "9"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            poll(takes_objects)
            yield endpoint, client
        finally:
            process.kill()


class Request(BaseHTTPRequestHandler):
    """The proxy's `handle` gets one of these, and answers it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        # Tests kill the client in the middle of its requests.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        self.name = self.path.partition("?")[0].rpartition("/")[2]
        if len(self.body) < length:
            self.close_connection = True
        elif self.command != "POST" and not self._is_signed_as_botocore_would():
            self.refuse(403, "SignatureDoesNotMatch")
        else:
            self.server.handle(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _is_signed_as_botocore_would(self):
        key, region, names, signature = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/([\w-]+)/s3/aws4_request, "
            r"SignedHeaders=(\S+), Signature=(\w+)",
            self.headers["Authorization"],
        ).groups()
        path, _, query = self.path.partition("?")
        request = botocore.awsrequest.AWSRequest(
            self.command,
            f"http://{self.headers['Host']}{urllib.parse.quote(urllib.parse.unquote(path))}",
            {name: self.headers[name] for name in names.split(";")},
            params=dict(urllib.parse.parse_qsl(query, keep_blank_values=True)),
        )
        request.context["timestamp"] = self.headers["X-Amz-Date"]
        signer = botocore.auth.S3SigV4Auth(
            botocore.credentials.Credentials(key, SECRET), "s3", region
        )
        text = signer.string_to_sign(request, signer.canonical_request(request))
        is_whole = self.headers["x-amz-content-sha256"] == hashlib.sha256(self.body).hexdigest()
        return is_whole and signer.signature(text, request) == signature

    @property
    def commits(self):
        return self.command == "PUT" and self.name.startswith("manifest-")

    def forward(self):
        """Returns the real server's status, headers and body."""
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, self.body, headers)
            response = upstream.getresponse()
            kept = {name: response.headers[name] or "0" for name in ["Content-Length"]}
            return response.status, kept if self.command == "HEAD" else {}, response.read()

    def reply(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def pass_on(self):
        self.reply(*self.forward())

    def refuse(self, status, code):
        self.reply(status, {}, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Request)
        self.upstream, self.handle = upstream.removeprefix("http://"), Request.pass_on
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    @contextlib.contextmanager
    def handling(self, handle):
        self.handle = handle
        try:
            yield
        finally:
            self.handle = Request.pass_on
