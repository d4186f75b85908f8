"""A stand-in engine that keeps what it is sent, and misbehaves as the request's `model` says."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = b'{ "choices":[{"finish_reason":"stop"}],  "own": 1.0 }'
FIRST_EVENT = (
    b': comment\n\ndata: {"id":"c","object":"chat.completion.chunk","created":1,"model":"m",'
    b'"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n'
)
LAST_EVENT = b"data: [DONE]\n\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.received.append((self.path, self.headers, body))
        self.close_connection = True
        streams = b'"stream":true' in body.replace(b" ", b"")
        if streams:
            self._head(200, "text/event-stream", ("transfer-encoding", "chunked"))
            self._chunk(FIRST_EVENT)
        if b'"dies"' in body:
            if streams:
                self._chunk(FIRST_EVENT[11:40])
            return
        if b'"hangs"' in body:
            self.rfile.read(1)  # returns once the guard hangs up
            self.server.abandoned.release()
            return
        if b'"waits"' in body:
            self.server.may_go_on.acquire(timeout=120)
        if streams:
            self._chunk(LAST_EVENT)
            self._chunk(b"")
        else:
            status = 503 if b'"fails"' in body else 200
            self._head(status, "application/json", ("content-length", len(ANSWER)))
            self.wfile.write(ANSWER)

    do_GET = do_POST

    def _head(self, status, content_type, framing):
        self.send_response(status)
        own = [("retry-after", "7"), ("set-cookie", "a=b"), ("connection", "close")]
        for name, value in [("content-type", content_type), framing, *own]:
            self.send_header(name, value)
        self.end_headers()

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


class Engine(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = []
        self.may_go_on, self.abandoned = threading.Semaphore(0), threading.Semaphore(0)

    def handle_error(self, *_):
        """The guard hangs up whenever its own client does."""


@contextmanager
def mock_engine():
    with Engine() as engine:
        threading.Thread(target=engine.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield engine
        finally:
            engine.shutdown()
