"""Headless Chromium, and what the dashboard's tests and its benchmark do with it."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "This needs chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*FLAGS.split(), "--disable-sync"])
