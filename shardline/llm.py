"""Offline batches, on a private server that lives no longer than the object or its process."""

import os
import random
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from numbers import Integral
from queue import Empty, SimpleQueue
from typing import Any, Literal, Self

from pydantic import ValidationError
from rich.console import Console
from rich.progress import track

from shardline.adapters import Choices, LoRARequest, one_for_each, with_requested
from shardline.client import Client
from shardline.errors import LaunchError, RequestError
from shardline.launcher.private import PrivateServer
from shardline.outputs import RequestOutput, by_token, completion_output, join
from shardline.sampling_params import Conversation, Prompt, SamplingParams, chat_messages, token_ids
from shardline.settings import ClientSettings, ServeSettings, describe

PromptLike = Prompt | Mapping[str, Any]  # the latter has "prompt" or "prompt_token_ids"
Params = SamplingParams | Sequence[SamplingParams] | None
Pending = Future[RequestOutput]

# In vLLM these set room aside for adapters, or split them. Here each gets its own, and is split.
_WITHOUT_EFFECT = {
    "enable_lora",
    "fully_sharded_loras",
    "max_loras",
    "max_cpu_loras",
    "max_lora_rank",
}


class LLM:
    """Other keyword arguments are the settings of `shardline serve`, such as `max_model_len`.

    `seed` makes a whole script repeatable, by giving a seed to each request that has none.

    `lora={"name": path}` loads adapters, and a call's `lora_request` chooses among them. A
    LoRARequest may also bring a new one, which costs a restart of the server.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tensor_parallel_size: int = 1,
        seed: int | None = None,
        tokenizer_mode: Literal["auto"] = "auto",
        tokenizer: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        if tokenizer_mode != "auto":
            raise ValueError(f"tokenizer_mode is {tokenizer_mode!r}; only 'auto' is supported")
        settings = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}
        if dtype := str(settings.pop("dtype", "")).removeprefix("torch."):
            settings["dtype"] = {"half": "float16", "float": "float32"}.get(dtype, dtype)
        client_only = ClientSettings.model_fields.keys() - ServeSettings.model_fields.keys()
        access = {name: settings.pop(name) for name in client_only & settings.keys()}
        own = {"port": 0, "http_port": 0, "drain_timeout": 0, "log_level": "warning"}
        given = {
            "model": os.fspath(model),
            "tokenizer": tokenizer and os.fspath(tokenizer),
            "tp": tensor_parallel_size,
        }
        try:
            checked = ServeSettings.model_validate(own | given | settings)
        except ValidationError as error:
            field, fault = describe(error)
            if field not in ServeSettings.model_fields:
                raise TypeError(f"LLM() does not support the argument {field!r}") from None
            raise ValueError(
                f"{'tensor_parallel_size' if field == 'tp' else field} {fault}"
            ) from None

        # Enough to keep every group's queue from running dry, however many prompts there are.
        self._window = min(
            2 * (checked.max_num_seqs or 192) * checked.replicas, checked.max_waiting
        )
        self._settings = checked
        self._seeds = random.Random(seed)
        # Unless told of an authority, it trusts its server's own certificate: a self-signed one.
        implied = {"api_key": checked.api_key, "tls_ca": checked.tls_cert}
        self._access: dict[str, Any] = implied | access
        self._server = PrivateServer(checked)
        self._restarting = threading.Lock()
        self._stop = weakref.finalize(self, self._server.stop)  # also runs at exit
        self.address = self._server.address
        if access or checked.tls_cert:
            self._check_access()

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Choices = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. `use_tqdm` shows a progress bar."""
        batch: Any = prompts
        batch = batch.tolist() if hasattr(batch, "tolist") else batch  # an array or a tensor
        if isinstance(batch, str | Mapping) or (len(batch) and isinstance(batch[0], Integral)):
            batch = [batch]
        return self._run([*map(_unwrap, batch)], False, sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Choices = None,
    ) -> list[RequestOutput]:
        """One result for each conversation, whose `prompt` is as the chat template wrote it."""
        single = messages and not isinstance(messages[0], list | tuple)
        batch: Any = [messages] if single else messages
        for conversation in batch:
            chat_messages(conversation)  # A string would otherwise be tokenized as plain text.
        return self._run(list(batch), True, sampling_params, lora_request, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        from shardline_router.checkpoint.gguf.repository import open_model
        from shardline_router.checkpoint.tokenizer import find_tokenizer, load_tokenizer

        settings = self._settings
        model = open_model(settings.model, settings.revision)
        return load_tokenizer(find_tokenizer(settings, model), settings)

    def get_default_sampling_params(self) -> SamplingParams:
        """Its unset fields take the model's own defaults."""
        return SamplingParams()

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_access(self) -> None:
        """A failed handshake looks like a router that is restarting, which a batch waits for."""
        try:
            with Client(self.address, connect_timeout=0, **self._access) as client:
                client.status()
        except (RequestError, ValueError) as error:
            self.close()
            raise ValueError(
                "this LLM cannot reach its own server; check tls_ca, tls_server_name, "
                f"tls_client_cert and tls_client_key: {error}"
            ) from None

    def _load(self, adapters: list[LoRARequest | None]) -> None:
        """Shards take their adapters as they start. Calls on other threads resume afterwards."""
        with self._restarting:
            lora = with_requested(self._settings.lora, adapters)
            if lora == self._settings.lora:
                return
            settings = ServeSettings.model_validate(dict(self._settings) | {"lora": lora})
            try:
                self._server.restart(settings)
            except LaunchError:
                self._server.restart(self._settings)
                raise
            self._settings = settings

    def _run(
        self, prompts: list[Any], is_chat: bool, params: Params, lora: Choices, show_progress: bool
    ) -> list[RequestOutput]:
        if not self._stop.alive:
            raise RuntimeError("this LLM is closed")
        params = params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if not all(isinstance(own, SamplingParams) for own in each):
            raise TypeError(
                f"sampling_params must be SamplingParams or a list of them, not {params!r:.100}"
            )
        if len(each) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")

        adapters = one_for_each(lora, len(prompts))
        self._load(adapters)

        each = [
            replace(p, model=a.lora_name) if a else p for p, a in zip(each, adapters, strict=True)
        ]
        each = [replace(p, seed=self._seeds.getrandbits(53)) if p.seed is None else p for p in each]

        pool = ThreadPoolExecutor(self._window, "shardline")
        client = Client(self.address, connect_timeout=60, **self._access)
        done: SimpleQueue[Pending] = SimpleQueue()

        def submit(index: int) -> Pending:
            future = pool.submit(_complete, client, index, prompts[index], each[index], is_chat)
            future.add_done_callback(done.put)
            return future

        try:
            # Not on this thread, where Ctrl-C could leave one of the pool's locks held for good.
            futures = pool.submit(lambda: [*map(submit, range(len(prompts)))]).result()
            finished = (self._next_done(done) for _ in futures)
            bar: dict[str, Any] = {"console": Console(stderr=True), "disable": not show_progress}
            for future in track(finished, "Generating", len(futures), **bar):
                future.result()  # The first failure ends the batch.
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            client.close()  # cancels whatever still runs
            pool.shutdown()

    def _next_done(self, done: SimpleQueue[Pending]) -> Pending:
        """Also watches the server: if that is gone for good, the clients would wait in vain."""
        while True:
            try:
                return done.get(timeout=0.2)
            except Empty:
                with self._restarting:
                    self._server.check()


def _unwrap(prompt: Any) -> Any:
    if not isinstance(prompt, Mapping):
        return prompt
    if set(prompt) not in ({"prompt"}, {"prompt_token_ids"}):
        raise ValueError(f"a prompt has the keys {[*prompt]}; use 'prompt' or 'prompt_token_ids'")
    return next(iter(prompt.values()))


def _complete(
    client: Client, index: int, prompt: Any, params: SamplingParams, is_chat: bool
) -> RequestOutput:
    if params.n < 1:
        raise ValueError(f"n is {params.n}; it must be at least 1")
    text: str | None
    try:
        if is_chat:
            text = client.detokenize(tokens := client.tokenize(prompt, params))
        elif isinstance(prompt, str):
            text, tokens = prompt, client.tokenize(prompt)
        else:
            text, tokens = None, token_ids(prompt)
        start = partial(client.chat, prompt) if is_chat else partial(client.generate, tokens)
        wholes = [join(start(params, n=1, seed=(params.seed or 0) + n)) for n in range(params.n)]
    except RequestError as error:
        raise RequestError(error.code(), f"prompt {index}: {error.details()}") from None

    scored = params.prompt_logprobs is not None
    return RequestOutput(
        request_id=str(index),
        prompt=text,
        prompt_token_ids=tokens,
        prompt_logprobs=[None, *map(by_token, wholes[0].prompt_logprobs)] if scored else None,
        outputs=[
            completion_output(n, whole, params.stop_token_ids or ())
            for n, whole in enumerate(wholes)
        ],
        num_cached_tokens=wholes[0].usage.cached_tokens,
    )
