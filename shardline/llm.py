"""Offline batches, on a private server that lives no longer than the object or its process."""

import os
import random
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

from rich.console import Console
from rich.progress import track

from shardline.adapters import Choices, LoRARequest, one_for_each, with_requested
from shardline.client import Client
from shardline.completing import as_answer, complete_chat, complete_prompt
from shardline.errors import LaunchError, RequestError
from shardline.hub_access import hub_access
from shardline.inputs import as_batch, unwrap
from shardline.launcher.private import PrivateServer
from shardline.outputs import RequestOutput
from shardline.sampling_params import Conversation, Prompt, SamplingParams, chat_messages
from shardline.settings import ClientSettings, ServeSettings
from shardline.vllm.flags import FLAGS
from shardline.vllm.keywords import translate_keywords

PromptLike = Prompt | Mapping[str, Any]  # the latter is a TextPrompt or a TokensPrompt
Params = SamplingParams | Sequence[SamplingParams] | None
Pending = Future[RequestOutput]
Job = Callable[..., RequestOutput]  # given a client and `params`


class LLM:
    """Other keyword arguments are vLLM's, and the settings of `shardline serve`.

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
        tokenizer_mode: str = "auto",
        tokenizer: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        client_only = ClientSettings.model_fields.keys() - ServeSettings.model_fields.keys()
        access = {name: settings.pop(name) for name in client_only & settings.keys()}
        own = {"port": 0, "http_port": 0, "drain_timeout": 0, "log_level": "warning"}
        named = {"tokenizer": tokenizer, "tokenizer_mode": tokenizer_mode}
        ranks = {} if tensor_parallel_size == 1 else {"tensor_parallel_size": tensor_parallel_size}
        translation = translate_keywords(
            named | ranks | settings, own | {"model": os.fspath(model)}
        )
        checked, self._variables = translation.settings, translation.variables

        # Enough to keep every group's queue from running dry, however many prompts there are.
        self._window = min(
            2 * (checked.max_num_seqs or 192) * checked.replicas, checked.max_waiting
        )
        self._settings = checked
        self._seeds = random.Random(seed)
        # Unless told of an authority, it trusts its server's own certificate: a self-signed one.
        implied = {"api_key": checked.api_key, "tls_ca": checked.tls_cert}
        self._access: dict[str, Any] = implied | access | {"use_proxy": False}
        self._server = PrivateServer(checked, self._variables)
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
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. `use_tqdm` shows a progress bar."""
        batch = [*map(unwrap, as_batch(prompts))]
        each = _one_for_each(sampling_params, len(batch))
        each = [replace(params, **own) for params, (_, own) in zip(each, batch, strict=True)]
        if priority is not None:
            if not hasattr(priority, "__len__") or len(priority) != len(batch):
                raise ValueError(f"priority must have a number for each of {len(batch)} prompts")
            each = [replace(p, priority=rank) for p, rank in zip(each, priority, strict=True)]
        jobs = [partial(complete_prompt, prompt=prompt) for prompt, _ in batch]
        return self._run(jobs, each, lora_request, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Choices = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """One result for each conversation, whose `prompt` is as the chat template wrote it.

        Calls of `tools` are in each output's `tool_calls`, and stay in its text too, as in vLLM.
        With a `chat_template` of the call's own, the output is not parsed at all.
        """
        known = FLAGS["chat-template-content-format"].usual
        if chat_template_content_format not in known:
            raise ValueError(
                f"chat_template_content_format is {chat_template_content_format!r}; "
                f"it must be one of {', '.join(known)}"
            )
        variables = dict(chat_template_kwargs or {})
        if add_generation_prompt is not None:
            variables.setdefault("add_generation_prompt", add_generation_prompt)
        if continue_final_message:
            variables.setdefault("continue_final_message", True)
        single = messages and not isinstance(messages[0], list | tuple)
        batch: Any = [messages] if single else messages
        for conversation in batch:
            chat_messages(conversation)  # A string would otherwise be tokenized as plain text.
        each = [
            replace(
                params,
                tools=tools or params.tools,
                chat_template_kwargs={**(params.chat_template_kwargs or {}), **variables} or None,
            )
            for params in _one_for_each(sampling_params, len(batch))
        ]
        if chat_template:
            return self._chat_by(chat_template, batch, each, lora_request, use_tqdm)
        jobs = [partial(complete_chat, messages=one, calls_in_text=bool(tools)) for one in batch]
        return self._run(jobs, each, lora_request, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, from transformers."""
        from shardline_router.checkpoint.gguf.repository import open_model
        from shardline_router.checkpoint.tokenizer import find_tokenizer, load_tokenizer

        settings = self._settings
        with hub_access(self._variables):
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

    def _chat_by(
        self,
        template: str,
        batch: list[Conversation],
        each: list[SamplingParams],
        lora: Choices,
        show_progress: bool,
    ) -> list[RequestOutput]:
        """A server runs no template that a request brings, so this process does."""
        tokenizer, texts, continues = self.get_tokenizer(), [], []
        for conversation, params in zip(batch, each, strict=True):
            if params.tool_choice not in (None, "", "auto", "none"):
                raise ValueError("to require a call, give chat_template to LLM(), not to chat()")
            given = dict(params.chat_template_kwargs or {})
            variables = {
                **self._settings.default_chat_template_kwargs,
                "add_generation_prompt": not given.get("continue_final_message"),
                **(
                    {"reasoning_effort": params.reasoning_effort} if params.reasoning_effort else {}
                ),
                **given,
            }
            continues.append(variables.get("continue_final_message"))
            options = {"tools": list(params.tools or ()) or None, "chat_template": template}
            texts.append(
                tokenizer.apply_chat_template(conversation, tokenize=False, **options | variables)
            )
        raw = [
            replace(p, tools=(), tool_choice="", chat_template_kwargs=None, reasoning_effort=None)
            for p in each
        ]
        prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        jobs = [partial(complete_prompt, prompt=prompt) for prompt in prompts]
        results = self._run(jobs, raw, lora, show_progress)
        return [
            replace(result if keeps else as_answer(result, tokenizer, params), prompt=text)
            for result, text, params, keeps in zip(results, texts, raw, continues, strict=True)
        ]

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
        self, jobs: Sequence[Job], each: list[SamplingParams], lora: Choices, show_progress: bool
    ) -> list[RequestOutput]:
        if not self._stop.alive:
            raise RuntimeError("this LLM is closed")
        adapters = one_for_each(lora, len(jobs))
        self._load(adapters)

        each = [
            replace(p, model=a.lora_name) if a else p for p, a in zip(each, adapters, strict=True)
        ]
        each = [replace(p, seed=self._seeds.getrandbits(53)) if p.seed is None else p for p in each]

        pool = ThreadPoolExecutor(self._window, "shardline")
        client = Client(self.address, connect_timeout=60, **self._access)
        done: SimpleQueue[Pending] = SimpleQueue()

        def submit(index: int) -> Pending:
            future = pool.submit(_finish, client, index, jobs[index], each[index])
            future.add_done_callback(done.put)
            return future

        # The server sees only a window of the batch, so the urgent must be in it first.
        order = sorted(range(len(jobs)), key=lambda index: each[index].priority)
        try:
            # Not on this thread, where Ctrl-C could leave one of the pool's locks held for good.
            futures = pool.submit(lambda: {index: submit(index) for index in order}).result()
            finished = (self._next_done(done) for _ in futures)
            bar: dict[str, Any] = {"console": Console(stderr=True), "disable": not show_progress}
            for future in track(finished, "Generating", len(futures), **bar):
                future.result()  # The first failure ends the batch.
            return [futures[index].result() for index in range(len(jobs))]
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


def _one_for_each(params: Params, prompts: int) -> list[SamplingParams]:
    params = params or SamplingParams()
    each = [params] * prompts if isinstance(params, SamplingParams) else list(params)
    if not all(isinstance(own, SamplingParams) for own in each):
        raise TypeError(
            f"sampling_params must be SamplingParams or a list of them, not {params!r:.100}"
        )
    if len(each) != prompts:
        raise ValueError(f"there are {prompts} prompts but {len(each)} SamplingParams")
    return each


def _finish(client: Client, index: int, job: Job, params: SamplingParams) -> RequestOutput:
    try:
        return replace(job(client, params=params), request_id=str(index))
    except RequestError as error:
        raise RequestError(error.code(), f"prompt {index}: {error.details()}") from None
