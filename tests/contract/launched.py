"""A launched model, as the contract's tests use it."""

import http.client
import json
from contextlib import closing

import psutil

from tests.servers import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "one, two, three, four,"  # continues " five, six, seven, ..."


class Launched:
    """Requests are greedy and short unless they say otherwise. Any field goes in the body as is."""

    def __init__(self, server, client, uid):
        self.server = server
        self.client = client
        self.uid = uid

    def chat(self, messages=QUESTION, stream=False, **fields):
        return self.client.chat.completions.create(
            model=self.uid, messages=messages, stream=stream, extra_body=_body(fields)
        )

    def complete(self, prompt=COUNTING, stream=False, **fields):
        return self.client.completions.create(
            model=self.uid, prompt=prompt, stream=stream, extra_body=_body(fields)
        )

    def text(self, prompt=COUNTING, **fields):
        return self.complete(prompt, **fields).choices[0].text

    def hold_open(self, **fields):
        """Ask for an endless reply and leave it unread. Leaving the `with` block disconnects."""
        body = {"model": self.uid, "prompt": "Once", "ignore_eos": True, **fields}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port)
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        return closing(connection)

    def describe(self):
        return self.server.get(f"/v1/models/{self.uid}").json()

    def stats(self):
        return self.server.get(f"/v1/models/{self.uid}/stats").json()

    def wait_for(self, **counts):
        wait_until(lambda: counts.items() <= self.stats().items(), f"the engine has {counts}")

    def processes(self):
        """The model's own, and then all that it has started."""
        own = psutil.Process(self.describe()["replicas"][0]["pid"])
        return [own, *own.children(recursive=True)]


def _body(fields):
    return {"temperature": 0, "max_tokens": 8} | fields
