"""How soon the dashboard is usable, with 1,000 runs of which one has 100,000 steps. It needs chromium.

    python -m benchmarks.dashboard

Prints one JSON line for each thing that a user does, with the median and the range of its seconds. Pages open in a new
browser context, so nothing is cached, and are usable once their table and all charts in view have been drawn.

Chromium goes on loading parts of its own interface after it has opened a window, and the first page shares the cores
with that. `--settle 3` lets it finish first, as it has in a browser that is already open.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict

from playwright.sync_api import Page

from tests.api.browser import chromium
from tests.support import sweeps
from tests.support.models import tiny_model
from tinsmith.launch import LocalServer

DRAWN = """last => {
  const inView = [...document.querySelectorAll("figure")].filter((one) => {
    const { top, height } = one.getBoundingClientRect();
    return height && top < innerHeight;
  });
  return inView.length && inView.every((one) => one.querySelector(".readouts").textContent.includes(last));
}"""
FIRST_ROW = 'name => document.querySelector("#run-table td.name > a")?.textContent === name'


def visit(page: Page, url: str, long_run: str, seconds: dict[str, list[float]]) -> None:
    def timed(what: str, action, condition: str, argument: str) -> None:
        started = time.perf_counter()
        action()
        page.wait_for_function(condition, arg=argument)
        seconds[what].append(time.perf_counter() - started)

    last_step = f"step {sweeps.LONG_STEPS:,}"
    timed("open the table and its charts", lambda: page.goto(url, wait_until="commit"), DRAWN, last_step)
    timed("search", lambda: page.get_by_label("Search runs").fill("sweep-0123"), FIRST_ROW, "sweep-0123")
    page.goto("about:blank")
    timed("open the long run", lambda: page.goto(f"{url}/#runs/{long_run}", wait_until="commit"), DRAWN, last_step)
    timed("zoom", lambda: page.get_by_label("To", exact=True).fill("300"), DRAWN, "step 300")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--settle", type=float, default=0, help="seconds between opening a window and using it")
    args = parser.parse_args()
    seconds: dict[str, list[float]] = defaultdict(list)
    with LocalServer(str(tiny_model("qwen3"))) as server, chromium() as browser:
        ids = sweeps.fill(server.state_dir, "local", server.base_model)
        for _ in range(args.repeats):
            with browser.new_context(viewport={"width": 1440, "height": 1100}, bypass_csp=True) as context:
                page = context.new_page()
                page.goto(f"{server.url}/api/v1/healthz")  # Starting a browser process is not the page's work.
                time.sleep(args.settle)
                visit(page, server.url, ids[-1], seconds)
    for what, values in seconds.items():
        summary = {"median": statistics.median(values), "least": min(values), "most": max(values)}
        print(json.dumps({"action": what, **{name: round(value, 3) for name, value in summary.items()}}))


if __name__ == "__main__":
    main()
