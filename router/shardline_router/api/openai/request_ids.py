"""The x-request-id header. It is only a label for the client: nothing is looked up by it."""

import re
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADER = b"x-request-id"
_FIT_TO_ECHO = re.compile(rb"[ -~]{1,256}")


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(_HEADER, b"")
        label = given if _FIT_TO_ECHO.fullmatch(given) else uuid.uuid4().hex.encode()

        async def send_labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (_HEADER, label)]
            await send(message)

        await self._app(scope, receive, send_labelled)
