"""Runs gcp-storage-emulator on the port in `sys.argv[1]`, with `ifGenerationMatch` implemented.

The emulator ignores that precondition. As Cloud Storage documents it, a request fails with status
412 unless the object's current generation matches, where 0 means that there is no object.
"""

import socketserver
import sys
import urllib.parse

from gcp_storage_emulator import exceptions, server


def get_current_generation(request, storage):
    """Returns the generation of the object that `request` names, or "0" if it doesn't exist."""
    name = request.params.get("object_id") or request.query.get("name", [None])[0]
    if not name:  # A multipart upload has the name in its body.
        name = request.data["meta"]["name"]
    try:
        metadata = storage.get_file_obj(request.params["bucket_name"], urllib.parse.unquote(name))
    except exceptions.NotFound:
        return "0"
    return metadata["generation"]


def add_precondition(handler):
    """Returns `handler`, wrapped in a check of `ifGenerationMatch`."""

    def handle_request(request, response, storage):
        expected_generations = request.query.get("ifGenerationMatch")
        if (
            expected_generations
            and get_current_generation(request, storage) != expected_generations[0]
        ):
            response.status = server.HTTPStatus.PRECONDITION_FAILED
            return response.json({"error": {"code": 412, "message": "conditionNotMet"}})
        return handler(request, response, storage)

    return handle_request


def main():
    for _, handlers in server.HANDLERS:
        handlers.update({method: add_precondition(handler) for method, handler in handlers.items()})
    socketserver.TCPServer.request_queue_size = 256  # With 5, TensorStore's connections time out.
    port = int(sys.argv[1])
    server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket").start()
    print("ready", flush=True)


if __name__ == "__main__":
    main()
