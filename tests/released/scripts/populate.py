"""Run by the first release, against its own stack. It prints what it left there, as JSON."""

import json
import tempfile
from pathlib import Path

from aenv_client import Fleet

DOCKERFILE = """
FROM base
COPY greeting /app/
RUN tr a-z A-Z < /app/greeting > /app/shouted
ENV MADE_BY=release
WORKDIR /app
"""
REMEMBER = 'read -r word; echo ready; read -r _; echo "$word"'

with Fleet.connect() as fleet, tempfile.TemporaryDirectory() as context:
    box = fleet.create(env={"COLOUR": "green"}, metadata={"owner": "ada"}, timeout=3600).get()
    box.write_file("/work/note", "before the snapshot").get()
    process = box.spawn(REMEMBER, stdin=True, tag="remembers").get()
    process.write("swordfish\n").get()
    assert next(iter(process.stream())).data == b"ready\n"
    watch = box.watch("/work", lease=3600).get()
    envd = box.exec(["md5sum", "/proc/1/exe"]).get()
    assert envd.exit_code == 0, envd
    snapshot = box.snapshot("ready").get()
    box.write_file("/work/note", "after the snapshot").get()
    box.pause().get()

    Path(context, "Dockerfile").write_text(DOCKERFILE)
    Path(context, "greeting").write_text("hello\n")
    template = fleet.build(context, name="app:1").get()

    left = {
        "sandbox": box.id,
        "process": process.id,
        "watch": watch.id,
        "envd": envd.stdout.decode(),
        "snapshot": snapshot.id,
        "template": template.info.id,
    }
    print(json.dumps(left))
