"""The loader's throughput from a bucket with 50 ms of latency: MinIO, behind a delaying proxy.

Run it under tests/isolate.
"""

import asyncio
import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import harness, loader

LATENCY_SECONDS = 0.05
STEP_COUNT = 10
SERVER_PORT = 9100
PROXY_PORT = 9101
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "crossbeam",
    "AWS_SECRET_ACCESS_KEY": "for-tests-only",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_ROOT_USER": "crossbeam",
    "MINIO_ROOT_PASSWORD": "for-tests-only",
    "MINIO_UPDATE": "off",
    "MINIO_CI_CD": "1",
}


async def run_through_proxy(command: list[str]) -> tuple[str, int]:
    """Returns the last line that `command` prints, and the number of requests that it made."""
    request_count = 0

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal request_count
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while chunk := await reader.read(2**16):
                if chunk.startswith((b"GET /", b"HEAD /")):
                    request_count += 1
                    await asyncio.sleep(LATENCY_SECONDS)
                writer.write(chunk)

    async def handle_connection(
        client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter
    ) -> None:
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", SERVER_PORT)
        await asyncio.gather(
            forward(client_reader, server_writer), forward(server_reader, client_writer)
        )

    async with await asyncio.start_server(handle_connection, "127.0.0.1", PROXY_PORT):
        result = await asyncio.to_thread(
            harness.run_timed, command, AWS_ENDPOINT_URL=f"http://127.0.0.1:{PROXY_PORT}"
        )
    return result.last_line, request_count


def main() -> None:
    import s3fs

    os.environ |= ENVIRONMENT
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CROSSBEAM_CACHE"] = f"{scratch}/cache"
        shard_directory = Path(scratch, "shards")
        shard_directory.mkdir()
        loader.write_sparse_shards(shard_directory, 8, 10**7)
        argv = [
            "minio",
            "server",
            "--quiet",
            f"--address=127.0.0.1:{SERVER_PORT}",
            f"{scratch}/minio",
        ]
        with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as server:
            try:
                time.sleep(3)
                bucket = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{SERVER_PORT}")
                bucket.mkdir("bucket")
                bucket.put(str(shard_directory), "bucket/shards", recursive=True)
                command = harness.build_module_command(
                    "loader", "read", "--data=s3://bucket/shards", f"--steps={STEP_COUNT}"
                )
                line, request_count = asyncio.run(run_through_proxy(command))
            finally:
                server.kill()
    print(f"{line}; {request_count:,} requests for {STEP_COUNT + 1} steps")


if __name__ == "__main__":
    main()
