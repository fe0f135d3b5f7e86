"""What the fork server imports: the same as a launcher has by the time it forks a shard."""

import gc
import importlib

from shardline.processes import prepare_environment

gc.disable()
importlib.import_module("shardline.cli")
prepare_environment()
importlib.import_module("shardline_shard.service.shard")
gc.freeze()
gc.enable()
