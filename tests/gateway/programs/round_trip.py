"""Moves a file both ways through the Python SDK, and prints the URLs that the gateway gave."""

import io
import os
import random
import sys

import httpx
from e2b import Sandbox

box, data = Sandbox.connect(sys.argv[1]), random.Random(0).randbytes(3 << 20)
for content in (data, io.BytesIO(data)):  # with a length, and without
    box.files.write("/tmp/round-trip", content, request_timeout=300)
    assert box.files.read("/tmp/round-trip", format="bytes", request_timeout=300) == data
signed = box.download_url("/tmp/round-trip")
assert httpx.get(signed, timeout=300).content == data
assert box.commands.run("stat -c %s /tmp/round-trip", timeout=300).stdout == f"{len(data)}\n"

api = httpx.Client(
    base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": os.environ["E2B_API_KEY"]}, http2=True
)
template = api.post("/v3/templates", json={"name": "round-trip"}).json()["templateID"]
print(signed, api.get(f"/templates/{template}/files/{'0' * 64}").json()["url"])
api.delete(f"/templates/{template}").raise_for_status()
