"""The baseline for PUT requests: the service's web framework and server, with a route that does nothing.

Arguments: PORT RESPONSE_BODY
"""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route


def main(port, response_body):
    async def handle_put(request):
        return Response(response_body)

    app = Starlette(routes=[Route("/v1/topics/{topic}/timers/{key}", handle_put, methods=["PUT"])])
    uvicorn.run(app, port=port, access_log=False, log_level="error", proxy_headers=False, server_header=False)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
