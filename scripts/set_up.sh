# How scripts/test gets what the tests need. Each `set_up_` function does nothing if its part is already there.

has() { command -v "$1" >/dev/null; }

fail() {
    echo "scripts/test: $*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

can_use_apt() {
    has apt-get && { [ "$(id -u)" = 0 ] || has sudo; }
}

# Takes the name of an apt package, and what to install where apt cannot be used.
install_package() {
    local package=$1 by_hand=$2
    can_use_apt || fail "Install $by_hand, and run this again. It installs that itself only with apt, as root or with sudo."
    echo "scripts/test: Installing $package with apt." >&2
    # A failed update is not the end: it takes only one unrelated source that is down.
    as_root apt-get update --quiet || true
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "$package" ||
        fail "apt could not install $package. Install $by_hand, and run this again."
}

set_up_venv() {
    local wanted
    wanted=$(cat pyproject.toml scripts/set_up.sh | cksum)
    if [ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ]; then return; fi
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "python3 must be Python 3.11 or later."
    python3 -c 'import ensurepip' 2>/dev/null || install_package python3-venv "Python's venv and ensurepip modules"
    python3 -m venv .venv
    .venv/bin/pip install --quiet --no-compile --editable '.[test]'
    # It declares Python 3.12, and runs on 3.11 too.
    .venv/bin/pip install --quiet --no-compile --no-deps --ignore-requires-python megatron-core==0.19.2
    echo "$wanted" >.venv/installed
}

set_up_sglang() {
    local tests=tests/samplers/sglang wanted packages
    wanted=$({ pwd && cat $tests/requirements.txt && declare -f set_up_sglang; } | cksum)
    if [ "$(cat .venv-sglang/installed 2>/dev/null)" = "$wanted" ]; then return; fi
    echo "scripts/test: Installing SGLang into .venv-sglang." >&2
    python3 -m venv --clear .venv-sglang
    .venv-sglang/bin/pip install --quiet --no-compile --requirement $tests/requirements.txt
    .venv-sglang/bin/pip install --quiet --no-compile --no-deps sglang==1.0.1
    # Python runs a .pth file at every start, so the shims reach each of SGLang's processes.
    packages=$(.venv-sglang/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    printf '%s\n' "$PWD/$tests/shims" "import sglang_on_cpu" >"$packages/sglang_on_cpu.pth"
    echo "$wanted" >.venv-sglang/installed
}

# Runs a command in a new network namespace that has only loopback.
exec_without_network() {
    has ip || install_package iproute2 "iproute2, with ip on the PATH"
    unshare --net --map-root-user true || fail "unshare cannot make a network namespace here; allow user namespaces, or run this as root."
    exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

set_up_postgresql() {
    # Debian and Ubuntu keep the server's programs off the PATH.
    if has initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then return; fi
    install_package postgresql "PostgreSQL's server, with initdb on the PATH"
}

set_up_iproute2() {
    if PATH="$PATH:/usr/sbin:/sbin" has ip; then return; fi
    install_package iproute2 "iproute2, with ip on the PATH"
}

set_up_chromium() {
    local by_hand="Chromium, as chromium on the PATH"
    if has chromium; then return; fi
    if can_use_apt && grep --quiet --ignore-case '^ID.*ubuntu' /etc/os-release; then
        # Ubuntu's package only installs a snap, which does not run in a container.
        echo "scripts/test: Installing Playwright's Chromium, and its libraries with apt." >&2
        playwright install --with-deps --no-shell chromium || fail "Install $by_hand, and run this again."
        ln -sf "$(playwright_chromium)" .venv/bin/chromium
    else
        install_package chromium "$by_hand"
    fi
}

playwright_chromium() {
    python -c '
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    print(playwright.chromium.executable_path)'
}
