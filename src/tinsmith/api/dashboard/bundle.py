"""Joining the page's JavaScript modules into one file, so that a browser makes one request for them and not twenty.

The modules may use two forms: `import { a, b } from "./file.js";` on one line, and `export` before a declaration.
A browser refuses a bundle with any other form, as a syntax error.
"""

import re
from graphlib import TopologicalSorter
from pathlib import Path

IMPORT = re.compile(r'^import (?P<names>\{.*\}) from "\./(?P<file>\w+\.js)";$', re.MULTILINE)
EXPORT = re.compile(r"^export (?=(?:const|class|function|async function\*?) ([\w$]+))", re.MULTILINE)


def bundle(folder: Path) -> str:
    """All the modules of a folder, each after those that it imports, and then uPlot.

    uPlot comes last so that it loads while the page's first requests are under way. Nothing draws before they return.
    """
    sources = {file.name: file.read_text(encoding="utf-8") for file in sorted(folder.glob("*.js"))}
    imports = {name: [found["file"] for found in IMPORT.finditer(source)] for name, source in sources.items()}
    modules = [_in_own_scope(name, sources[name]) for name in TopologicalSorter(imports).static_order()]
    uplot = (folder / "vendor/uPlot.iife.min.js").read_text(encoding="utf-8")
    return "\n".join(["const modules = {};", *modules, uplot])


def _in_own_scope(name: str, source: str) -> str:
    exported = ", ".join(EXPORT.findall(source))
    body = IMPORT.sub(r'const \g<names> = modules["\g<file>"];', source)
    body = EXPORT.sub("", body)
    return f'modules["{name}"] = (() => {{\n{body}\nreturn {{ {exported} }};\n}})();\n'
