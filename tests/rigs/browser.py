"""Headless Chromium, which can reach nothing but loopback."""

import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

import pytest

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--enable-logging=stderr",  # for the console
    "--virtual-time-budget=3000",  # for the page's own requests
    *("--window-size=1400,800", "--hide-scrollbars"),
)


def table_rows(url, screenshot):
    """The text of each cell of each row, once the page's scripts have run."""
    return visit(url, screenshot).rows


def visit(url, screenshot):
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed: see scripts/setup.sh")
    with tempfile.TemporaryDirectory() as profile:
        command = [program, *_FLAGS, f"--user-data-dir={profile}", f"--screenshot={screenshot}"]
        command += ["--no-sandbox"] if os.geteuid() == 0 else []
        environment = {"PATH": os.defpath, "HOME": profile}
        done = subprocess.run(
            [*command, "--dump-dom", url], env=environment, capture_output=True, timeout=300
        )
    assert done.returncode == 0, done.stderr.decode()
    return Page(done.stdout.decode(), done.stderr.decode(errors="replace"))


class Page(HTMLParser):
    """What the document holds, once its scripts have run."""

    def __init__(self, html, log):
        super().__init__()
        self.console = [line for line in log.splitlines() if ":CONSOLE" in line]
        self.elements = []
        """Each is a tag and its attributes."""
        self.texts = []
        self._rows = []
        self._in_cell = False
        self.feed(html)

    @property
    def rows(self):
        return [[" ".join(cell.split()) for cell in row] for row in self._rows if row]

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "tr":
            self._rows.append([])
        elif tag == "td":
            self._rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag != "td"

    def handle_data(self, text):
        if self.cdata_elem not in ("script", "style"):
            self.texts.append(text)
        if self._in_cell:
            self._rows[-1][-1] += f" {text}"
