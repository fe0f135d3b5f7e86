"""What the Python API raises."""

import grpc


class LaunchError(RuntimeError):
    """A server could not be started, or could not be kept running."""


class RequestError(grpc.RpcError):
    """A call failed. It can be caught, and asked for its code, like any gRPC error."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def __str__(self) -> str:
        return f"{self._details} [{self._code.name}]"
