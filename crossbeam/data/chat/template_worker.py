"""The process that compiles and renders chat templates, under limits on CPU time and memory.

It runs as a script and imports nothing of crossbeam, so that it starts quickly. Each request and
each response is one line of JSON. A response has one key: `result`, `error` for an exception in the
template, or `limit` for an exceeded resource limit. `template_sandbox.py` is the client.
"""

import contextlib
import datetime
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

MAX_MEMORY_BYTES = 2**30


class GenerationExtension(jinja2.ext.Extension):
    """Renders transformers' `{% generation %}` block between U+FDD0 and U+FDD1."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        """Returns the nodes of one block, whose opening tag is the parser's current token."""
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start = jinja2.nodes.Output([jinja2.nodes.Const("\ufdd0")])
        end = jinja2.nodes.Output([jinja2.nodes.Const("\ufdd1")])
        return [start, jinja2.nodes.Scope(body), end]


def raise_exception(message: str) -> NoReturn:
    """Implements the function with which a template rejects a conversation."""
    raise jinja2.TemplateError(message)


def format_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Implements `tojson` with transformers' parameters. Jinja's built-in filter escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class TemplateServer:
    """Compiles and renders templates, which the client identifies by a key."""

    def __init__(self) -> None:
        self.environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[GenerationExtension, jinja2.ext.loopcontrols],
        )
        self.environment.filters["tojson"] = format_json
        self.environment.globals["raise_exception"] = raise_exception
        self.environment.globals["strftime_now"] = self.format_date
        self.templates: dict[str, jinja2.Template] = {}
        self.date = ""

    def format_date(self, format: str) -> str:
        """Implements `strftime_now`, for the date in the current request."""
        return datetime.date.fromisoformat(self.date).strftime(format)

    def compile_template(self, key: str, source: str) -> dict[str, object]:
        """Compiles `source`, and responds with the names of the variables that it reads."""
        tree = self.environment.parse(source)
        names = {node.name for node in tree.find_all(jinja2.nodes.Name) if node.ctx == "load"}
        self.templates[key] = self.environment.from_string(tree)
        return {"result": sorted(names)}

    def render_template(
        self, key: str, variables: dict[str, object], date: str, max_length: int
    ) -> dict[str, object]:
        """Responds with the output of the template `key`, unless it exceeds `max_length`."""
        self.date = date
        text = self.templates[key].render(variables)
        if len(text) > max_length:
            return {"limit": f"writes more than {max_length:,} characters"}
        text.encode()  # An unpaired surrogate raises here, and not in the tokenizer.
        return {"result": text}

    def handle_request(self, request: dict[str, Any]) -> dict[str, object]:
        """Returns the response to `request`. The process dies if it exceeds `cpu_seconds`."""
        # SIGPROF has no handler, so it ends the process even within a call to C code.
        signal.setitimer(signal.ITIMER_PROF, request.pop("cpu_seconds"))
        try:
            if "source" in request:
                return self.compile_template(**request)
            return self.render_template(**request)
        except MemoryError:
            return {"limit": f"needs more than {MAX_MEMORY_BYTES // 2**30} GiB of memory"}
        except Exception as error:  # A template can raise any exception.
            return {"error": " ".join(str(error)[:400].split())}
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    """Serves requests from stdin until it is closed."""
    # A scheduler signals every process of a job. This one ends when its input is closed.
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2:
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # This fails where the inherited limit is lower, and on macOS.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    server = TemplateServer()
    for line in sys.stdin.buffer:
        response = server.handle_request(json.loads(line))
        sys.stdout.buffer.write(json.dumps(response).encode() + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
