"""A stand-in for a llama-server of the future. Its slot files are of a kind that kvseq cannot know.

MOCK_SLOT_VERSION is their version. It also has a WebSocket route, which echoes.
"""

import json
import os
import struct
import sys
from pathlib import Path

from aiohttp import web

held = []


def flag(name):
    return sys.argv[len(sys.argv) - sys.argv[::-1].index(name)]


async def props(_request):
    settings = {"n_ctx": 512}
    return web.json_response({"model_path": flag("-m"), "total_slots": 1, "default_generation_settings": settings})


async def completion(request):
    body = await request.json()
    held[:] = body["prompt"]
    return web.json_response({"timings": {"prompt_n": len(held)}, "body": body, "flags": sys.argv[1:]})


async def save(request):
    content = struct.pack(f"<4sII{len(held)}i", b"qsgg", int(os.environ["MOCK_SLOT_VERSION"]), len(held), *held)
    content += b"\x07" * (100 + 64 * len(held))
    Path(flag("--slot-save-path"), (await request.json())["filename"]).write_bytes(content)
    return web.json_response({"n_written": len(content)})


async def echo(request):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    async for message in socket:
        await socket.send_str(json.dumps([request.query["model"], message.data]))
    return socket


async def nothing(_request):
    return web.json_response([])


if __name__ == "__main__":
    if "--help" in sys.argv:
        sys.exit(print("--cache-ram N"))
    application = web.Application()
    application.add_routes([web.get("/props", props), web.post("/completion", completion), web.post("/slots/0", save)])
    application.add_routes([web.get("/v1/realtime", echo), web.route("*", "/{other:.*}", nothing)])
    web.run_app(application, path=flag("--host"), print=None)
