"""Opening a page in headless Chromium, which answers with a POST."""

import functools
import http.server
import json
import os
import queue
import shutil
import subprocess
import threading

CHROMIUM = shutil.which("chromium")
FLAGS = [
    "--headless",
    "--enable-unsafe-webgpu",  # it takes a software adapter only with this
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]


def answer_of(site, profile):
    answers = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    handler = functools.partial(Handler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        # Chromium brings its own software driver.
        plain = {k: v for k, v in os.environ.items() if not k.startswith(("LD_LIBRARY", "VK_"))}
        command = [CHROMIUM, *FLAGS, f"--user-data-dir={profile}", address]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=plain) as browser:
            try:
                return answers.get(timeout=300)
            finally:
                browser.terminate()
                server.shutdown()
