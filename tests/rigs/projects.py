"""Compose projects for tests and benchmarks, and the images that they name."""

import re
import textwrap

from tests.rigs import debian, oci

PASSWD = "root:x:0:0::/root:/bin/sh\npostgres:x:999:999::/var/lib/postgresql:/bin/sh\n"
# As the official image's does: a private server for the set-up, and then the real one.
POSTGRES_ENTRYPOINT = """#!/bin/sh -e
if [ ! -e "$PGDATA/PG_VERSION" ]; then
    initdb --auth=trust --no-sync
    echo 'host all all all trust' >> "$PGDATA/pg_hba.conf"
    pg_ctl -o "-c listen_addresses=" -w start
    for script in /docker-entrypoint-initdb.d/*.sql; do psql -f "$script"; done
    pg_ctl -m fast -w stop
fi
exec "$@"
"""
# It keeps one connection, so a transaction spans requests. Each request's body is its SQL.
WEB_SERVER = """
import http.server, psycopg2
database = psycopg2.connect(host="db", user="postgres")
database.autocommit = True

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        cursor = database.cursor()
        cursor.execute(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200)
        self.end_headers()
        self.wfile.write(repr(cursor.fetchall() if cursor.description else None).encode())

http.server.HTTPServer(("", 8000), Handler).serve_forever()
"""
SHOP = """
services:
  web:
    build: web
    ports: ["80:8000"]
    depends_on: {db: {condition: service_healthy}}
    healthcheck: {test: "netstat -ltn | grep -q :8000", interval: 2s, retries: 30}
  db:
    image: postgres:test
    volumes: [data:/var/lib/postgresql/data, ./init:/docker-entrypoint-initdb.d:ro]
    healthcheck: {test: [CMD, pg_isready], interval: 2s, retries: 60}
volumes: {data: }
"""


def write_project(folder, compose, **files):
    """Returns the Compose file. In a file's name, `__` stands for a slash."""
    for name, text in {"compose.yaml": compose, **files}.items():
        (path := folder / name.replace("__", "/")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
    return folder / "compose.yaml"


def pull(fleet, folder, name, image):
    return fleet.pull(f"oci:{oci.write_layout(folder / name, image)}", name=name).get()


def build_shop(fleet, folder, **options):
    """A web server and a real PostgreSQL, whose table `stock` has one row."""
    common = debian.unpacked("postgresql", "python3-psycopg2")
    version = re.search(rb"usr/lib/postgresql/(\d+)/", common.tar)[1].decode()
    own = oci.layer(
        oci.file("etc/passwd", PASSWD),
        oci.file("entrypoint", POSTGRES_ENTRYPOINT, mode=0o755),
        oci.folder("var/lib/postgresql/data", 0o700, uid=999, gid=999),
        oci.folder("var/run/postgresql", uid=999, gid=999),
    )
    postgres = oci.busybox_image(
        *(common, own),
        env=[f"PATH=/usr/lib/postgresql/{version}/bin:/bin", "PGDATA=/var/lib/postgresql/data"],
        user="postgres",
        entrypoint=["/entrypoint"],
        cmd=["postgres", "-c", "listen_addresses=*", "-c", "shared_buffers=16MB"],
    )
    pull(fleet, folder, "postgres:test", postgres)
    pull(fleet, folder, "python:test", oci.busybox_image(common))
    files = {
        "web__Dockerfile": 'FROM python:test\nCOPY app.py /\nCMD ["python3", "/app.py"]\n',
        "web__app.py": WEB_SERVER,
        "init__stock.sql": "create table stock (count int); insert into stock values (100);",
    }
    compose = write_project(folder / "shop", SHOP, **files)
    return fleet.build_compose(compose, name="shop", **{"memory_mb": 512, **options}).get()
