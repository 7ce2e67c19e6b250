"""A throw-away PostgreSQL on a unix socket."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from support.needs import unavailable


class Postgres:
    def __enter__(self):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not found:
            unavailable("PostgreSQL is missing: apt-get install postgresql")
        self._bin = found[-1].parent
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self.folder = Path(tempfile.mkdtemp(prefix="gputrim-pg-"))
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run(
            "initdb", "-U", "gputrim", "--auth=trust", "--no-sync", "-E", "UTF8", "--locale=C"
        )
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-k {self.folder} -c listen_addresses=''"
        self._run("pg_ctl", "start", "-w", "-l", str(self.folder / "log"), "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "immediate")

    def new_database(self):
        name = f"t{uuid.uuid4().hex}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, database):
        return f"postgresql://gputrim@/{database}?host={self.folder}"

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", self.folder / "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd="/", check=True, stdout=subprocess.DEVNULL, timeout=120
        )
