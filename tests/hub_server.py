"""The named sets' shards, from a mock of the Hugging Face hub."""

import contextlib
import hashlib

from helpers import QuietHandler, serving


@contextlib.contextmanager
def hub_server(corpus, monkeypatch):
    """A hub on loopback. `faults` spoil its next answers; `gets` records each file asked for."""

    class Hub(QuietHandler):
        faults, gets = [], []

        def do_GET(self):
            name = self.path.rsplit("/", 1)[1]
            body = (corpus / ("shard_09999.parquet" if "6542" in name else "shard_00000.parquet")).read_bytes()
            if self.faults[:1] == [429]:
                return self.reply(self.faults.pop(0), headers={"RateLimit": '"resolvers";r=0;t=0'})
            if self.faults[:1] == ["hang up"]:
                raise ConnectionError(self.faults.pop(0))
            if "/resolve/" in self.path:
                stated = {"X-Linked-ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Linked-Size": len(body)}
                cdn = f"http://localhost:{self.server.server_port}/cdn/{name}"
                return self.reply(302, headers={"Location": cdn, "X-Repo-Commit": "a" * 40, **stated})
            self.gets.append(name)
            fault = self.faults.pop(0) if self.faults else None
            self.reply(200, {"short": body[:1000], "changed": body[:-1] + b"?", None: body}[fault])

        do_HEAD = do_GET

    with serving(Hub) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        yield Hub
