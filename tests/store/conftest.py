"""A PostgreSQL server and an S3 server of the tests' own, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest
from moto.server import ThreadedMotoServer

from tinsmith.launch import free_port


@pytest.fixture(scope="session")
def postgres_url():
    initdb = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None) or shutil.which("initdb")
    assert initdb, "These tests need PostgreSQL's server, which scripts/test installs."
    programs = Path(initdb).resolve().parent
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = dict(user=user, cwd=folder, stdout=subprocess.DEVNULL)
        subprocess.run(
            [programs / "initdb", "-N", "-E", "UTF8", "-A", "trust", "-U", "test", folder], check=True, **options
        )
        command = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with subprocess.Popen(command, **options) as server:
            try:
                url = f"postgresql://test@127.0.0.1:{port}/postgres"
                while not answers(url):
                    assert server.poll() is None
                    time.sleep(0.1)
                yield url
            finally:
                server.send_signal(signal.SIGINT)


def answers(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


@pytest.fixture(scope="session")
def s3_endpoint():
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()
