"""Runs inside a sandbox: echoes requests and WebSocket frames, and streams events. Usage: ADDRESS PORT"""

import base64
import hashlib
import json
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WEBSOCKET_SALT = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
CLOSE = 8


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        if self.headers["Upgrade"]:
            self.websocket()
        elif self.path == "/events":
            self.events()
        else:
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            seen = {
                "path": self.path,
                "headers": {k.lower(): v for k, v in self.headers.items()},
                "size": len(body),
            }
            text = json.dumps(seen).encode()
            self.wfile.write(b"HTTP/1.1 418 Teapot\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text))

    do_POST = do_GET

    def events(self) -> None:
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n")
        self.rfile.read(1)
        Path("client-left").touch()

    def websocket(self) -> None:
        accept = base64.b64encode(
            hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_SALT).encode()).digest()
        )
        head = b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        head += b"Sec-WebSocket-Protocol: chat\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept
        # The first frame shares a packet with the handshake, which is where proxies lose it.
        self.wfile.write(head + bytes([0x81, len(self.path)]) + self.path.encode())
        while not self.close_connection:
            kind, length = self.rfile.read(2)
            mask, masked = self.rfile.read(4), self.rfile.read(length & 127)
            self.wfile.write(
                bytes([kind, length & 127, *(byte ^ mask[at % 4] for at, byte in enumerate(masked))])
            )
            self.close_connection = kind & 15 == CLOSE


ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET
ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Echo).serve_forever()
