"""An HTTP proxy on loopback that notes what it is asked for, and forwards nothing."""

from socketserver import StreamRequestHandler, ThreadingTCPServer

from tests.rig.loopback import InBackground

_PROXIES = "http_proxy", "https_proxy", "all_proxy", "grpc_proxy"


class Proxy(InBackground, ThreadingTCPServer):
    """`env` names it for every protocol, and exempts no host. `asked` has each request's line."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.asked, self.address = [], f"127.0.0.1:{self.server_address[1]}"
        env = dict.fromkeys(_PROXIES, f"http://{self.address}") | {"no_proxy": ""}
        self.env = env | {name.upper(): value for name, value in env.items()}


class _Handler(StreamRequestHandler):
    def handle(self):
        self.server.asked.append(self.rfile.readline().decode(errors="replace").strip())
        self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
