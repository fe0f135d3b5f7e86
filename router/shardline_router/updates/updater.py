"""What the calls that change a running server do, whichever API they come by."""

import asyncio
import logging

from grpc import StatusCode

from shardline_protos import inference_pb2 as api
from shardline_router.adapters import LiveAdapter
from shardline_router.checkpoint.adapters import resolve_adapter
from shardline_router.checkpoint.successor import resolve_successor
from shardline_router.cluster.identity import weights_of
from shardline_router.engine import Engine
from shardline_router.errors import FieldError, RequestError, StartError
from shardline_router.settings import RouterSettings
from shardline_router.updates.journal import Journal
from shardline_router.updates.rollout import Rollout, RolloutError, StrandedError

log = logging.getLogger(__name__)

_MOST_ADAPTERS, _LONGEST_NAME, _LONGEST_PATH = 4096, 256, 4096
_POLL_SECONDS = 0.005


class Updater:
    def __init__(self, engine: Engine, settings: RouterSettings, journal: Journal) -> None:
        self._engine, self._settings, self._journal = engine, settings, journal
        self._adapters = engine.model.adapters
        self._adapters.restore(journal.updates)

    async def load_adapter(self, name: str, path: str, replace: bool) -> None:
        self._check_allowed()
        _check_text("lora_name", name, _LONGEST_NAME)
        _check_text("lora_path", path, _LONGEST_PATH)
        self._check_name(name, replace)
        try:
            adapter = LiveAdapter(await asyncio.to_thread(resolve_adapter, name, path))
        except StartError as error:
            fault = str(error).removeprefix(f"--lora {name}: ")
            raise FieldError("lora_path", f"cannot be loaded: {fault}") from None
        await self._try_out(adapter)
        if not adapter.files:
            raise FieldError("lora_path", f"cannot be loaded: {adapter.error:.1000}")
        self._check_name(name, replace)  # Another call may have taken it meanwhile.
        self._adapters.by_name[name] = adapter
        self._save()
        log.info("loaded the adapter %r from %r", name, adapter.spec.source)

    def unload_adapter(self, name: str) -> None:
        self._check_allowed()
        _check_text("lora_name", name, _LONGEST_NAME)
        if self._adapters.by_name.pop(name, None) is None:
            raise FieldError("lora_name", f"{name!r} is not a loaded adapter", StatusCode.NOT_FOUND)
        self._save()
        log.info("unloaded the adapter %r", name)

    async def reload(self, name: str, revision: str) -> api.Weights:
        self._check_allowed()
        _check_text("model", name, _LONGEST_PATH)
        if self._engine.reloading:
            raise RequestError("another reload is under way", StatusCode.ABORTED)
        self._engine.reloading = True
        # Half a reload would leave two models serving, so it goes on even if its caller leaves.
        self._reload = asyncio.create_task(self._reload_or_explain(name, revision or None))
        if failure := await asyncio.shield(self._reload):
            raise RequestError(failure, StatusCode.FAILED_PRECONDITION)
        return weights_of(self._engine.membership.model)

    async def _reload_or_explain(self, name: str, revision: str | None) -> str:
        engine, model, settings = self._engine, self._engine.model, self._settings
        try:
            spec, sampling = await asyncio.to_thread(
                resolve_successor, name, revision, model, settings
            )
            await Rollout(engine, spec, settings.recovery_timeout).run()
        except (StartError, RolloutError) as error:
            log.error("the reload of %r failed: %r", name, str(error))
            if isinstance(error, StrandedError):
                return f"the reload failed, and groups now differ; reload again: {error}"
            return f"the reload failed, and the old weights are still served: {error}"
        finally:
            engine.reloading = False
        model.spec.CopyFrom(spec)
        model.default_sampling.CopyFrom(sampling)
        self._journal.updates.model, self._journal.updates.revision = name, spec.revision
        self._save()
        log.info("reloaded: every group serves %r", spec.source)
        return ""

    async def _try_out(self, adapter: LiveAdapter) -> None:
        """One group loads it, which shows that it fits and settles which files it has."""
        engine, idle = self._engine, 0.0
        engine.trials.append(adapter)
        try:
            while not (adapter.files or adapter.error):
                idle = 0 if engine.serving else idle + _POLL_SECONDS
                if idle > self._settings.recovery_timeout:
                    raise RequestError("no group is ready to load it", StatusCode.UNAVAILABLE)
                engine.act()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            engine.trials.remove(adapter)

    def _check_allowed(self) -> None:
        if not self._settings.allow_runtime_updates:
            message = "this server was started without --allow-runtime-updates"
            raise RequestError(message, StatusCode.PERMISSION_DENIED)

    def _check_name(self, name: str, replace: bool) -> None:
        model, known = self._engine.model, self._adapters.by_name
        if name in (model.name, *model.aliases):
            raise FieldError("lora_name", f"{name!r} is the name of the base model")
        if name in known and not replace:
            raise FieldError("lora_name", f"{name!r} is already loaded; load_inplace replaces it")
        if name not in known and len(known) >= _MOST_ADAPTERS:
            raise RequestError(f"{_MOST_ADAPTERS:,} adapters are loaded, which is the limit")

    def _save(self) -> None:
        self._adapters.save(self._journal.updates)
        self._journal.write()


def _check_text(field: str, text: str, longest: int) -> None:
    if not (0 < len(text) <= longest and text.isprintable()):
        raise FieldError(field, f"must have 1 to {longest:,} characters, all printable")
