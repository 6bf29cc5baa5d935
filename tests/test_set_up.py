"""The set-up of scripts/test, on a PATH that has only stand-ins for the system's programs."""

import shutil
import subprocess
from pathlib import Path

import pytest

SET_UP = Path(__file__).parents[1] / "scripts" / "set_up.sh"
INSTALL = "install --quiet --yes --no-install-recommends"
NO_SERVER_PROGRAMS = "compgen() { return 1; }"


@pytest.fixture
def set_up(tmp_path):
    """Runs both steps with the given programs, each a line of shell. Returns the exit status and all output."""

    def run(user_id, **programs):
        programs = {"id": f"echo {user_id}", "grep": "exit 1", **programs}
        for name, line in programs.items():
            program = tmp_path / name.replace("_", "-")
            program.write_text(f"#!/bin/sh\n{line}\n")
            program.chmod(0o755)
        (tmp_path / "env").symlink_to(shutil.which("env"))
        script = f'set -euo pipefail; source "{SET_UP}"; {NO_SERVER_PROGRAMS}; set_up_postgresql; set_up_chromium'
        command = [shutil.which("bash"), "-c", script]
        ended = subprocess.run(command, env={"PATH": str(tmp_path)}, cwd=tmp_path, capture_output=True, text=True)
        return ended.returncode, ended.stdout + ended.stderr

    return run


def test_nothing_is_done_when_both_are_there(set_up):
    assert set_up(0, initdb="", chromium="", apt_get='echo apt "$@"') == (0, "")


def test_root_installs_what_is_missing(set_up):
    status, printed = set_up(0, initdb="", apt_get='echo apt "$@"')
    assert status == 0
    assert f"apt {INSTALL} chromium" in printed and "postgresql" not in printed


def test_another_user_installs_through_sudo(set_up):
    status, printed = set_up(1000, apt_get="exit 1", sudo='echo sudo "$@"')
    assert status == 0
    assert f"apt-get {INSTALL} postgresql" in printed and f"apt-get {INSTALL} chromium" in printed


def test_ubuntu_takes_playwrights_chromium(set_up):
    programs = {"grep": "", "playwright": 'echo playwright "$@"', "python": "echo /browser", "ln": 'echo ln "$@"'}
    status, printed = set_up(0, initdb="", apt_get="exit 1", **programs)
    assert status == 0
    assert "playwright install --with-deps" in printed and "ln -sf /browser .venv/bin/chromium" in printed


@pytest.mark.parametrize(
    ("user_id", "programs"),
    [(0, {}), (1000, {"apt_get": ""}), (0, {"apt_get": "exit 100"})],
    ids=["no apt", "no sudo", "apt fails"],
)
def test_it_stops_and_says_what_to_install(set_up, user_id, programs):
    status, printed = set_up(user_id, **programs)
    assert status == 1
    assert "Install PostgreSQL's server, with initdb on the PATH" in printed
