"""The baseline for webhooks: the service's HTTP client, posting a constant body from 64 tasks.

Arguments: URL
"""

import asyncio
import sys

import aiohttp
import uvloop


async def post_forever(session, url):
    while True:
        async with session.post(url, data=b"{%b}" % (b" " * 200)):
            pass


async def main(url):
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*[post_forever(session, url) for _ in range(64)])


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
