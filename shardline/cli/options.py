"""Makes a flag and an environment variable of each field of a settings class."""

import json
import os
import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic import BaseModel, SecretStr, ValidationError
from pydantic.fields import FieldInfo

from shardline.settings import describe, flags_of

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound=BaseModel)


class _Option(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        # Click takes an empty variable for an unset one, which would leave a server open.
        if (
            self.metavar == "SECRET"
            and value is None
            and any(n in os.environ for n in self.envvar or ())
        ):
            raise click.BadParameter("its environment variable is set, but empty", ctx, self)
        # For a Service named shardline, Kubernetes sets SHARDLINE_PORT=tcp://10.0.0.1:50051.
        is_service_link = str(self.name).endswith("port") and str(value).startswith("tcp://")
        return None if is_service_link else value


class _Pair(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        # Click would split at spaces, which a path may have.
        return re.split(r",\s*(?=[^,=]+=)", rv)


class _Name(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        # One name may have spaces or commas in it, so several need JSON.
        with suppress(ValueError):
            names = json.loads(rv)
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                return names
        return [rv]


class OutputFile(click.Path):
    """Checked before the work, which may be long, is done."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(str(super().convert(value, param, ctx)))
        if not path.parent.is_dir():
            self.fail(f"there is no folder {path.parent}")
        if not (path.exists() or os.access(path.parent, os.W_OK)):
            self.fail(f"the folder {path.parent} is not writable")
        if self._suffixes and path.suffix.lower() not in self._suffixes:
            self.fail(f"{path} must end in one of {', '.join(self._suffixes)}")
        return path


def option(*flags: str, fallbacks: Sequence[str] = (), **details: Any) -> Callable[[F], F]:
    """A click option that can also be set by SHARDLINE_<FLAG>, or failing that by `fallbacks`."""
    switches = [flag.partition("/")[0] for flag in flags if flag.startswith("--")]
    names = [flag[2:].replace("-", "_").upper() for flag in switches]
    variables = [*(f"SHARDLINE_{name}" for name in names), *fallbacks]
    return click.option(*flags, cls=_Option, envvar=variables, show_default=True, **details)


def settings_options(
    *kinds: type[BaseModel],
    fallbacks: Mapping[str, Sequence[str]] | None = None,
    without: Container[str] = (),
) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        fields = [f for kind in kinds for f in kind.model_fields.items() if f[0] not in without]
        for name, field in reversed(fields):
            if field.is_required():
                command = click.argument(name, envvar=f"SHARDLINE_{name.upper()}")(command)
                continue
            flags = flags_of(name, field)
            if field.default is True:
                flags[0] += f"/--no-{flags[0][2:]}"
            command = option(
                *flags,
                name,
                fallbacks=(fallbacks or {}).get(name, ()),
                help=field.description,
                **{"default": field.default} | _type_of(field),
            )(command)
        return command

    return decorate


def build(kind: type[S], values: Mapping[str, Any]) -> S:
    try:
        return kind(**{name: values[name] for name in kind.model_fields})
    except ValidationError as error:
        name, fault = describe(error)
        raise click.UsageError(f"{flags_of(name, kind.model_fields[name])[0]} {fault}") from None


def is_given(name: str) -> bool:
    """Whether the user set an option by its flag or its own variable, rather than by a fallback."""
    context = click.get_current_context()
    variables = next(each.envvar or () for each in context.command.params if each.name == name)
    return context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE or any(
        os.environ.get(variable) for variable in variables if variable.startswith("SHARDLINE_")
    )


def _type_of(field: FieldInfo) -> dict[str, Any]:
    kind = field.annotation
    if kind is bool:
        return {"is_flag": True}
    if kind == dict[str, Any]:
        return {"default": "{}", "metavar": "JSON"}
    if kind == list[str]:
        return {"type": _Name(), "multiple": True, "default": (), "metavar": "NAME"}
    if get_origin(kind) is dict:
        return {"type": _Pair(), "multiple": True, "default": (), "metavar": "NAME=PATH"}
    if NoneType in get_args(kind):
        kind = next(arg for arg in get_args(kind) if arg is not NoneType)
    if get_origin(kind) is Literal:
        return {"type": click.Choice(get_args(kind))}
    if kind is Path:
        return {"metavar": "FILE"}
    if get_args(kind)[:1] == (SecretStr,):
        return {"metavar": "SECRET"}
    return {"type": kind}
