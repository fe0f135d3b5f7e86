"""The entry point of the processes that the launcher executes. Not for use by hand."""

import os
import signal
import socket
import sys

from shardline.errors import LaunchError
from shardline.launcher.children import JOURNAL_VARIABLE, SETTINGS_VARIABLE
from shardline.launcher.notices import Notice, RouterView, post
from shardline.launcher.server import ServerSupervisor
from shardline.processes import become_router
from shardline.settings import ServeSettings, part
from shardline.telemetry import start_logging
from shardline_router.settings import RouterSettings

role, fd, parent = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
settings = ServeSettings.model_validate_json(os.environ.pop(SETTINGS_VARIABLE))
to_parent = socket.socket(fileno=fd)
to_parent.set_inheritable(False)

if role == "router":
    become_router(
        part(RouterSettings, settings),
        settings,
        observe=lambda *seen: post(to_parent, Notice(view=RouterView.of(*seen))),
        complain=lambda error: post(to_parent, Notice(error=error)),
        journal_fd=int(os.environ[JOURNAL_VARIABLE]) if settings.allow_runtime_updates else None,
    )

signal.pthread_sigmask(signal.SIG_SETMASK, [])  # whatever the thread that started us had blocked
start_logging(settings, "launcher")
try:
    ServerSupervisor(settings, lambda view: post(to_parent, Notice(view=view)), owner=parent).run()
except LaunchError as error:
    post(to_parent, Notice(error=str(error)))
    os._exit(1)
os._exit(0)  # Unloading torch would take longer than the whole stop.
