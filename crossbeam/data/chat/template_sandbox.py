"""Runs chat templates in a child process, which is `template_worker.py`.

A template is untrusted code. Jinja's sandbox restricts what it can access, but not how long it
runs or how much it allocates, and only the operating system can limit those for every expression.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from crossbeam.errors import Error, InputError
from crossbeam.storage.checksummed_files import JsonObject, JsonValue
from crossbeam.storage.content_hash import hash_bytes

WORKER_SCRIPT = Path(__file__).with_name("template_worker.py")
# A published template renders a message in about 0.1 ms, though a few are quadratic in the count.
BASE_CPU_SECONDS = 2.0
CPU_SECONDS_PER_MESSAGE = 0.01
BASE_OUTPUT_LENGTH = 2**20
OUTPUT_LENGTH_PER_INPUT_CHARACTER = 16


class TemplateError(InputError):
    """A template rejects a conversation, or renders it so that it cannot be trained on."""


class SandboxedTemplate:
    """A Jinja template, with the filters and functions that transformers provides."""

    def __init__(self, source: str, date: str) -> None:
        """Compiles nothing yet. `date` is the ISO date that `strftime_now` formats."""
        self.source = source
        self._date = date
        self._key = hash_bytes(source.encode(errors="replace"))

    def get_variable_names(self) -> list[str]:
        """Returns the name of each variable that the template reads."""
        worker = _get_worker(os.getpid())
        with worker.lock:
            return worker.compile_template(self._key, self.source)

    def render(self, variables: Mapping[str, object], message_count: int, location: str) -> str:
        """Returns the template's output.

        Args:
            variables: The template's variables, which are passed as JSON.
            message_count: The number of messages, which raises the limit on CPU time.
            location: The conversation's file and line, for error messages.

        Raises:
            TemplateError: The template raised an exception.
            InputError: The template has a syntax error, or exceeds a resource limit.
        """
        variables_json = json.dumps(variables, default=str)
        max_length = BASE_OUTPUT_LENGTH + OUTPUT_LENGTH_PER_INPUT_CHARACTER * len(variables_json)
        options = json.dumps({"key": self._key, "date": self._date, "max_length": max_length})
        # The variables are spliced in, so that a long conversation is serialized only once.
        request = f'{options[1:-1]}, "variables": {variables_json}'
        cpu_seconds = BASE_CPU_SECONDS + CPU_SECONDS_PER_MESSAGE * message_count
        worker = _get_worker(os.getpid())
        with worker.lock:
            worker.compile_template(self._key, self.source)
            try:
                return str(worker.send_request(request, cpu_seconds, location))
            except TemplateError as error:
                raise TemplateError(f"the chat template can't render {location}: {error}") from None


class _WorkerClient:
    """The connection to one worker process, which is started on demand. Callers hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._variable_names: dict[str, list[str]] = {}  # For each compiled template, by key.
        self._owner_process_id = os.getpid()
        atexit.register(self.stop_process)

    def compile_template(self, key: str, source: str) -> list[str]:
        """Compiles `source` unless the process has it, and returns the variables that it reads."""
        if key not in self._variable_names:
            request = json.dumps({"key": key, "source": source})[1:-1]
            try:
                names = self.send_request(request, BASE_CPU_SECONDS, "its compilation")
            except TemplateError as error:
                raise InputError(f"the chat template can't be read: {error}") from None
            self._variable_names[key] = names
        return self._variable_names[key]

    def send_request(self, request: str, cpu_seconds: float, location: str) -> JsonValue:
        """Returns the result of `request`, the members of a JSON object without its braces.

        Raises:
            TemplateError: The template raised an exception.
            InputError: The template exceeded `cpu_seconds` or another resource limit.
        """
        response_line = self._exchange_line(f'{{"cpu_seconds": {cpu_seconds}, {request}}}\n')
        if response_line.endswith(b"\n"):
            response = json.loads(response_line)
        else:
            response = self._handle_exit(cpu_seconds, location)
        if "limit" in response:
            raise InputError(
                f"the chat template {response['limit']} for {location}; "
                "set another data.chat_template"
            )
        if "error" in response:
            raise TemplateError(response["error"])
        return response["result"]

    def stop_process(self) -> None:
        """Kills the worker process, unless this process has inherited it through a fork."""
        if self._process is not None and self._owner_process_id == os.getpid():
            self._process.kill()
            with contextlib.suppress(BrokenPipeError):
                self._process.communicate()
        self._process = None
        self._variable_names.clear()

    def _exchange_line(self, request_line: str) -> bytes:
        """Returns the worker's response, which has no final newline if the worker has exited."""
        if self._process is None:
            command = [sys.executable, "-P", str(WORKER_SCRIPT)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin and self._process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(request_line.encode())
                self._process.stdin.flush()
            return self._process.stdout.readline()
        except BaseException:
            # After an interrupt, the next request would receive the response to this one.
            self.stop_process()
            raise

    def _handle_exit(self, cpu_seconds: float, location: str) -> JsonObject:
        """Waits for the worker that has exited, and returns a response that gives the cause."""
        assert self._process
        status = self._process.wait()
        self.stop_process()
        if status == -signal.SIGPROF:
            return {"limit": f"takes more than {cpu_seconds:.0f} s of CPU time"}
        if status in (-signal.SIGSEGV, -signal.SIGABRT):
            return {"limit": "crashes its process"}
        raise Error(f"the chat template's process ended with status {status} on {location}")


@functools.cache
def _get_worker(process_id: int) -> _WorkerClient:
    """Returns one client per process, since a forked child cannot share its parent's pipes."""
    return _WorkerClient()
