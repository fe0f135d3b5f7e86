"""What the fork server imports: all that a router or a shard would."""

import gc
import os
import sys
from importlib import import_module

from shardline.processes import prepare_environment
from tests.rig.forkserver import run_module


def _execute_in_place(_, command, env):
    """The launcher executes its router, which would throw these imports away."""
    run_module(command[command.index("-m") + 1 :], env)


gc.disable()
import_module("shardline.cli")
prepare_environment()

sys.modules["torch"] = None  # so that transformers is as a router has it
import_module("shardline_router.server")
import_module("transformers.models.auto.tokenization_auto")
del sys.modules["torch"]

import_module("shardline_shard.service.shard")
gc.freeze()
gc.enable()
os.execve = _execute_in_place
