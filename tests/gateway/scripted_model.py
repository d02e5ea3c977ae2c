"""An OpenAI-compatible server on loopback, whose answers come from a function."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply("application/json", json.dumps({"object": "list", "data": []}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/v1/responses":
            results = [i["output"] for i in request["input"] if "output" in i]
            reply = _response(self._next(results), len(results))
            return self._reply("application/json", json.dumps(reply))
        results = [each["content"] for each in request["messages"] if each["role"] == "tool"]
        reply = _completion(self._next(results), len(results), streamed=request.get("stream"))
        if request.get("stream"):
            return self._reply(
                "text/event-stream", f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"
            )
        return self._reply("application/json", json.dumps(reply))

    def _next(self, results):
        self.server.results[:] = results
        return self.server.script(results)

    def _reply(self, media_type, text):
        self.send_response(200)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


def _response(step, number):
    ids = {"id": f"item-{number}", "call_id": f"call-{number}", "status": "completed"}
    match step:
        case str():
            text = {"type": "output_text", "text": step, "annotations": []}
            item = {"type": "message", "role": "assistant", "content": [text]}
        case name, str(text):
            item = {"type": "custom_tool_call", "name": name, "input": text}
        case name, arguments:
            item = {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
    return {"id": f"response-{number}", "object": "response", "output": [ids | item]}


def _completion(step, number, *, streamed):
    message, reason = {"role": "assistant", "content": step}, "stop"
    if not isinstance(step, str):
        function = {"name": step[0], "arguments": json.dumps(step[1])}
        call = {"index": 0, "id": f"call-{number}", "type": "function", "function": function}
        message, reason = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    return {
        "id": f"completion-{number}",
        "object": "chat.completion.chunk" if streamed else "chat.completion",
        "created": 0,
        "model": "scripted",
        "choices": [
            {"index": 0, "finish_reason": reason, "delta" if streamed else "message": message}
        ],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }


@contextmanager
def scripted_model(script):
    """`script` gets the tools' results so far, and returns (tool, arguments) or the final text.

    The server has `url`, and the `results` of the latest request.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.script, server.results = script, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
