"""Install a wheel or a URL in a clean environment, and use it from outside the checkout.

python .ci/check-install.py dist/glmchat-*.whl
python .ci/check-install.py git+file://$PWD
"""

import contextlib
import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys
import tempfile
import termios
import time
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
QUESTION, ANSWER = "What is 2+2?", "The answer is 4."
ESCAPES = re.compile(rb"\x1b\[[0-9;?<>=$ ]*[A-Za-z]")
PATIENCE_S = 600  # the first run compiles the kernels


def install(target, folder):
    venv.create(folder, with_pip=True)
    pip = [folder / "bin/pip", "install", "-q", "--disable-pip-version-check"]
    subprocess.run([*pip, "--only-binary", ":all:", target], check=True)
    (site,) = folder.glob("lib/python*/site-packages")
    return site


def check_files(site):
    assert not (site / "torch").exists(), "torch was installed"
    sources = {
        path.relative_to(CHECKOUT)
        for path in (CHECKOUT / "glmchat").rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert {".cu", ".tcss"} <= {path.suffix for path in sources}
    missing = sorted(str(path) for path in sources if not (site / path).exists())
    assert not missing, f"not in the package: {missing}"


def check_ask(glmchat, options):
    command = [glmchat, "ask", QUESTION, "--json", *options]
    reply = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL))
    assert reply["content"] == ANSWER, reply


def check_app(glmchat, options):
    keyboard, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (40, 120))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen([glmchat, *options], **streams, start_new_session=True) as app:
        os.close(terminal)
        try:
            read_until(keyboard, "tiny-glm")
            os.write(keyboard, f"{QUESTION}\r".encode())
            read_until(keyboard, ANSWER)
            os.write(keyboard, b"\x11")  # Ctrl+Q
            with contextlib.suppress(OSError):  # how a terminal says that its program has ended
                read_until(keyboard, "\0never")
            assert app.wait(PATIENCE_S) == 0
        finally:
            app.kill()


def read_until(keyboard, text):
    shown, deadline = b"", time.monotonic() + PATIENCE_S
    while text.encode() not in ESCAPES.sub(b"", shown):
        is_ready = select.select([keyboard], [], [], max(deadline - time.monotonic(), 0))[0]
        assert is_ready, f"never saw {text!r} after {ESCAPES.sub(b'', shown)[-3000:].decode()}"
        shown = shown[-100_000:] + os.read(keyboard, 1 << 16)


def main(target):
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        check_files(install(target, scratch / "venv"))
        model = shutil.copytree(CHECKOUT / "tests/fixtures/tiny-glm", scratch / "tiny-glm")
        os.chdir(scratch)
        for kind in ("CACHE", "CONFIG", "DATA"):
            os.environ[f"XDG_{kind}_HOME"] = str(scratch / kind.lower())
        os.environ.update(HF_HUB_OFFLINE="1", TERM="xterm-256color", PYTHONPATH="")
        options = ["--model", model, "--temperature", "0"]
        check_ask(scratch / "venv/bin/glmchat", options)
        check_app(scratch / "venv/bin/glmchat", options)
        os.chdir(CHECKOUT)
    print(f"{target} holds every file, and runs ask and the app on Python {sys.version.split()[0]}")


if __name__ == "__main__":
    main(sys.argv[1])
