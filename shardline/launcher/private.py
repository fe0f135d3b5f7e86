"""A supervisor in a child process, for a program that has other things to do."""

import os
import signal
import subprocess
from collections.abc import Mapping

from shardline.errors import LaunchError
from shardline.launcher import children, notices
from shardline.settings import ServeSettings

_STOP_SECONDS = 10


class PrivateServer:
    """Nothing of the caller's is run again or inherited, so it needs no `__main__` guard."""

    def __init__(self, settings: ServeSettings, variables: Mapping[str, str] | None = None) -> None:
        self._variables = dict(variables or {})
        self._owner = os.getpid()
        self._drain_timeout = settings.drain_timeout
        self._start(settings)

    def restart(self, settings: ServeSettings) -> None:
        """Keeps its ports, so that clients find it again."""
        self.stop()
        self._start(settings.model_copy(update=self._ports))

    def _start(self, settings: ServeSettings) -> None:
        self._inbox, to_owner = notices.channel()
        with to_owner:
            self._process = subprocess.Popen(
                children.command("supervisor", to_owner, self._owner),
                env=children.environment(settings) | self._variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[to_owner.fileno()],
                start_new_session=True,  # A notebook's interrupt is for the cell, not for it.
            )
        self._failure = ""
        try:
            notice = notices.receive(self._inbox)
            if not (notice and notice.view):
                raise LaunchError(self._explain(notice))
        except BaseException:
            self._kill()
            raise
        self.address = notice.view.address
        self._ports = notice.view.model_dump(include={"port", "http_port"})

    def check(self) -> None:
        """Raises if the server has ended by itself."""
        if not self._failure and self._process.poll() is not None:
            self._failure = self._explain(notices.receive(self._inbox))
        if self._failure:
            raise LaunchError(self._failure)

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return  # This is a fork of the owner, which still wants its server.
        try:
            self._process.send_signal(signal.SIGTERM)
            self._process.wait(self._drain_timeout + _STOP_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self._kill()

    def _explain(self, last: notices.Notice | None) -> str:
        return (
            last.error if last else f"the launcher {children.describe_exit(self._process.wait())}"
        )

    def _kill(self) -> None:
        self._process.kill()  # Its children die with it.
        self._process.wait()
        self._inbox.close()
