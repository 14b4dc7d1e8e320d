"""The least that a Python proxy can do: uvicorn and Starlette, with httpx over aiohttp."""

import sys
from collections.abc import AsyncIterator

import httpx
import uvicorn
from httpx_aiohttp import HttpxAiohttpClient
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route


def main(port: str, backend: str) -> None:
    limits = httpx.Limits(max_connections=4096)
    client = HttpxAiohttpClient(base_url=backend, limits=limits, timeout=300, trust_env=False)

    async def relay(request: Request) -> Response:
        outgoing = client.build_request("POST", request.url.path, content=await request.body())
        reply = await client.send(outgoing, stream=True)
        kind = reply.headers["content-type"]
        if kind != "text/event-stream":
            return Response(await reply.aread(), reply.status_code, media_type=kind)

        async def chunks() -> AsyncIterator[bytes]:
            try:
                async for chunk in reply.aiter_raw():
                    yield chunk
            finally:
                await reply.aclose()

        return StreamingResponse(chunks(), media_type=kind)

    app = Starlette(routes=[Route("/v1/chat/completions", relay, methods=["POST"])])
    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False, backlog=4096)


if __name__ == "__main__":
    main(*sys.argv[1:])
