"""A supervisor in a child process, for a program that has other things to do."""

import os
import signal
import subprocess

from shardline.errors import LaunchError
from shardline.launcher import children, notices
from shardline.settings import ServeSettings

_STOP_SECONDS = 10


class PrivateServer:
    """Nothing of the caller's is run again or inherited, so it needs no `__main__` guard."""

    def __init__(self, settings: ServeSettings) -> None:
        self._owner = os.getpid()
        self._drain_timeout = settings.drain_timeout
        inbox, to_owner = notices.channel()
        with inbox:
            with to_owner:
                self._process = subprocess.Popen(
                    children.command("supervisor", to_owner, self._owner),
                    env=children.environment(settings),
                    stdin=subprocess.DEVNULL,
                    pass_fds=[to_owner.fileno()],
                    start_new_session=True,  # A notebook's interrupt is for the cell, not for it.
                )
            try:
                notice = notices.receive(inbox)
                if notice is None:
                    raise LaunchError(
                        f"the launcher {children.describe_exit(self._process.wait())}"
                    )
                if notice.view is None:
                    raise LaunchError(notice.error)
            except BaseException:
                self._kill()
                raise
        self.address = notice.view.address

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

    def _kill(self) -> None:
        self._process.kill()  # Its children die with it.
        self._process.wait()
