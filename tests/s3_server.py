"""An S3 server on loopback, and a gateway before it that sees every request and can spoil any."""

import contextlib
import http.client
import json
import os
import re
import sys
import time
import uuid
from fnmatch import fnmatchcase
from urllib.parse import parse_qs, unquote, urlparse

import boto3
import requests

from helpers import QuietHandler, free_port, server_process, serving

KEYS = {"AWS_ACCESS_KEY_ID": "test-access-key", "AWS_SECRET_ACCESS_KEY": "test-secret-key"}


def moto_server():
    port = free_port()
    return server_process([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port)


class Iam:
    """Holds each key that has a policy to it, and a federation token to the policy that it was asked with."""

    def __init__(self):
        self.policies, self.used, self.denied = {}, set(), []

    def note_token(self, request, reply):
        if request.startswith(b"Action=GetFederationToken") and (key := re.search(b"<AccessKeyId>(.*?)<", reply)):
            self.policies[key[1].decode()] = json.loads(parse_qs(request.decode())["Policy"][0])

    def allows(self, method, path, headers, body):
        key, service = re.search(r"Credential=([^/]+)/\d+/[^/]*/([^/]+)", headers["Authorization"]).groups()
        if key not in self.policies:
            return True
        action, resource = self._s3(method, path) if service == "s3" else (self._query(service, body), "*")
        self.used.add(action)
        for statement in self.policies[key]["Statement"]:
            resources = statement["Resource"] if isinstance(statement["Resource"], list) else [statement["Resource"]]
            if action in statement["Action"] and any(fnmatchcase(resource, each) for each in resources):
                return True
        self.denied.append((action, resource))
        return False

    def _query(self, service, body):
        return f"{service}:{parse_qs(body.decode())['Action'][0]}"

    def _s3(self, method, path):
        place, query = unquote(urlparse(path).path).strip("/"), parse_qs(urlparse(path).query, keep_blank_values=True)
        if "/" in place:
            deletes = "AbortMultipartUpload" if "uploadId" in query else "DeleteObject"
            action = {"GET": "GetObject", "HEAD": "GetObject", "DELETE": deletes}.get(method, "PutObject")
        elif method == "PUT":
            settings = {"publicAccessBlock": "PutBucketPublicAccessBlock", "lifecycle": "PutLifecycleConfiguration"}
            action = settings[next(iter(query))] if query else "CreateBucket"
        else:
            action = "ListBucketMultipartUploads" if "uploads" in query else "ListBucket"
        return f"s3:{action}", f"arn:aws:s3:::{place}"


class Gateway(contextlib.ExitStack):
    """`fault(method, path)` gives None, a status, "hang up", "lose reply", "cut short", "drip", or seconds to wait."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream, self.bucket, self.requests = upstream, f"test-{uuid.uuid4().hex}", []
        self.heal()
        self.iam, self.drops = Iam(), None  # the latter is a header
        requests.post(f"{upstream}/moto-api/reset", timeout=60)  # an account has one default bucket
        keys = {name.lower(): value for name, value in KEYS.items()}
        self.client = boto3.Session().client("s3", "us-east-1", endpoint_url=upstream, **keys)
        self.client.create_bucket(Bucket=self.bucket)
        self.url = self.enter_context(serving(self._handler()))

    def heal(self):
        self.fault = lambda method, path: None

    def environment(self):
        no_files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        return KEYS | no_files | {"AWS_ENDPOINT_URL": self.url, "AWS_DEFAULT_REGION": "us-east-1"}

    def objects(self, part=""):
        listed = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])
        return [item["Key"] for item in listed if part in item["Key"]]

    def checkpoints(self, name="tiny"):
        return sorted({key.split("/")[-2] for key in self.objects(f"/{name}/checkpoints/")})

    def unfinished_uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])

    def _handler(self):
        gateway = self

        class Handler(QuietHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def forward(self):
                length = int(self.headers.get("Content-Length", 0))
                if len(body := self.rfile.read(length)) < length:
                    raise ConnectionError("the client has gone")
                gateway.requests.append((self.command, self.path, dict(self.headers)))
                fault = gateway.fault(self.command, self.path)
                if not gateway.iam.allows(self.command, self.path, self.headers, body):
                    return self.reply(403, b"<Error><Code>AccessDenied</Code></Error>")
                if isinstance(fault, int):
                    return self.reply(fault)
                if fault == "drip":  # often enough that no read times out
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                    while self.wfile.write(b"."):
                        time.sleep(0.5)
                if isinstance(fault, float):
                    time.sleep(fault)
                if fault != "hang up":
                    connection = http.client.HTTPConnection(urlparse(gateway.upstream).netloc)
                    headers = {
                        name: value for name, value in self.headers.items() if name not in ("Expect", gateway.drops)
                    }
                    connection.request(self.command, self.path, body, headers)
                    response = connection.getresponse()
                    content = response.read()
                    connection.close()
                    gateway.iam.note_token(body, content)
                if fault in ("hang up", "lose reply"):
                    raise ConnectionError(fault)
                own = ("connection", "transfer-encoding", "date", "server")
                headers = {name.title(): value for name, value in response.getheaders() if name.lower() not in own}
                self.close_connection = fault == "cut short"
                self.reply(response.status, content[:1] if self.close_connection else content, headers)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        return Handler
