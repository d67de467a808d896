"""Runs in a pod: passes connections on to the store, so that one test can have an outage of its own."""

import asyncio
import sys


async def copy(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()


async def forward(reader, writer):
    store_reader, store_writer = await asyncio.open_connection(sys.argv[1], 8333)
    await asyncio.gather(copy(reader, store_writer), copy(store_reader, writer), return_exceptions=True)


async def serve():
    await (await asyncio.start_server(forward, port=8333)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
