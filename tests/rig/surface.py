"""Reads the public surface as facts, each of which stays true through any compatible change.

At a release, `python -m tests.rig.surface` adds the checkout's facts to tests/released.txt.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import click
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

import shardline
from shardline.cli import main
from shardline_protos import inference_pb2, phase_name, wire_pb2
from shardline_router.api.http.app import create_app
from shardline_router.monitoring.metrics import Metrics
from shardline_router.stream import Times

ROOT = Path(shardline.__file__).parents[1]  # of the code that is read, which may be an export
RELEASED = Path(__file__).parents[1] / "released.txt"

_HEADER = """\
# What has been released, one fact a line. tests/test_released.py fails if one is no longer true.
# To add a release, run `python -m tests.rig.surface` in its checkout. Never remove a line.
"""
_REQUIRES = " requires only:"
_CONTEXT_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")


def today():
    return {
        *command_facts(main),
        *python_facts({name: getattr(shardline, name) for name in shardline.__all__}),
        *proto_facts(inference_pb2.DESCRIPTOR),
        *_http_facts(),
        *_metric_facts(),
        *_span_facts(),
        *make_facts((ROOT / "Makefile").read_text()),
        *chart_facts(yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())),
    }


def released():
    return {line for line in RELEASED.read_text().splitlines() if not line.startswith("#")}


def broken(promised, facts):
    """The promises that `facts` do not keep. To require less than was promised keeps one."""
    required = [_requirement(fact) for fact in facts if _REQUIRES in fact]

    def is_kept(promise):
        if _REQUIRES not in promise:
            return promise in facts
        subject, names = _requirement(promise)
        return any(of == subject and needed <= names for of, needed in required)

    return sorted(promise for promise in promised if not is_kept(promise))


def _requires(subject, names):
    return " ".join([subject + _REQUIRES, *names])


def _requirement(fact):
    subject, _, names = fact.partition(_REQUIRES)
    return subject, set(names.split())


def command_facts(command, path="shardline"):
    subject = f"command `{path}`"
    yield _requires(subject, [each.opts[0] for each in command.params if each.required])
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments, 1):
        yield f"{subject} takes {argument.name} as argument {position}"
    for parameter in command.params:
        variables = parameter.envvar or ()
        for flag in [*parameter.opts, *parameter.secondary_opts]:
            if isinstance(parameter, click.Option):
                yield f"{subject} takes {flag} {'alone' if parameter.is_flag else 'with a value'}"
            if parameter.multiple:
                yield f"{subject} takes {flag} many times"
            for choice in getattr(parameter.type, "choices", ()):
                yield f"{subject} takes {flag} {choice}"
            for variable in [variables] if isinstance(variables, str) else variables:
                yield f"{subject} reads {flag} from {variable}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(subcommand, f"{path} {name}")


def python_facts(exported):
    for name, value in exported.items():
        subject = f"python {name}"
        yield f"{subject} is exported"
        if inspect.isfunction(value):
            yield from _signature_facts(subject, value, is_method=False)
        elif inspect.isclass(value):
            yield from _class_facts(subject, value)


def _class_facts(subject, kind):
    if issubclass(kind, Exception):
        for base in kind.__mro__[1 : kind.__mro__.index(Exception) + 1]:
            yield f"{subject} is caught as {base.__name__}"
    if inspect.isfunction(kind.__init__):
        yield from _signature_facts(subject, kind.__init__, is_method=True)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{subject} has the field {field.name}"
    for name, member in inspect.getmembers_static(kind):
        if name.startswith("_") and name not in _CONTEXT_METHODS:
            continue
        if isinstance(member, property):
            yield f"{subject} has the property {name}"
        elif inspect.isfunction(member):
            yield from _signature_facts(f"{subject}.{name}", member, is_method=True)


def _signature_facts(subject, function, is_method):
    yield f"{subject} is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    required = []
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{subject} takes {'**kwargs' if each.kind is each.VAR_KEYWORD else '*args'}"
            continue
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{subject} takes {each.name} by name"
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{subject} takes {each.name} at position {position}"
        if each.default is each.empty:
            required.append(each.name)
        else:
            yield f"{subject} takes {each.name} as {each.default!r} by default"
    yield _requires(subject, required)


def proto_facts(file):
    for service in file.services_by_name.values():
        for method in service.methods:
            given = "stream " * method.client_streaming + method.input_type.full_name
            returned = "stream " * method.server_streaming + method.output_type.full_name
            yield f"proto rpc {method.full_name}({given}) returns ({returned})"
    yield from _type_facts(file.message_types_by_name.values(), file.enum_types_by_name.values())


def _type_facts(messages, enums):
    for enum in enums:
        for value in enum.values:
            yield f"proto enum {enum.full_name}.{value.name} = {value.number}"
    for message in messages:
        yield f"proto message {message.full_name}"
        for field in message.fields:
            label = "repeated " if field.is_repeated else "optional " * field.has_presence
            scalar = FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            named = field.message_type or field.enum_type
            kind = named.full_name if named else scalar
            yield f"proto field {field.full_name} = {field.number}: {label}{kind}"
        yield from _type_facts(message.nested_types, message.enum_types)


def _http_facts():
    model = SimpleNamespace(
        name="m", names=["m"], aliases=(), spec=wire_pb2.Model(), tokenizer=None
    )
    app = create_app(SimpleNamespace(model=model), updater=None)
    for route in app.routes:
        for method in route.methods:
            yield f"http {method} {route.path}"
    document = app.openapi()
    for path, operations in document["paths"].items():
        if body := operations.get("post", {}).get("requestBody"):
            shape = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            schema = document["components"]["schemas"][shape]
            yield from (f"http POST {path} takes {name}" for name in schema["properties"])
            yield _requires(f"http POST {path}", schema.get("required", ()))


def _metric_facts():
    """Of a router with one shard, since a series shows its labels only once it has a sample."""
    members = {0: SimpleNamespace(report=wire_pb2.Report())}
    group = SimpleNamespace(name="g0", state=inference_pb2.GROUP_STATE_READY, members=members)
    group.ready, group.degraded, group.roster = False, False, SimpleNamespace(absent=())
    model = SimpleNamespace(name="m", spec=wire_pb2.Model(), prefix_caching=True)
    model.adapters, model.speculation = SimpleNamespace(by_name={}), None
    dispatcher = SimpleNamespace(waiting=0, running=0, kv_cache_usage=0, schedulers={})
    metrics = Metrics(model, SimpleNamespace(groups={"g0": group}), dispatcher)
    for family in metrics.registry.collect():
        for sample in family.samples:
            yield f"metric {sample.name} is of a {family.type}"
            yield from (f"metric {sample.name} has the label {label}" for label in sample.labels)


def _span_facts():
    """From the source, since only a server that starts, serves and recovers makes them all."""
    files = [file for folder in ("router", "shard") for file in (ROOT / folder).rglob("*.py")]
    source = "\n".join(file.read_text() for file in files)
    durations = ast.parse(re.search(r"^class Durations\b.*\n(?:(?: .*)?\n)+", source, re.M)[0])
    step_parts = [node.target.id for node in ast.walk(durations) if isinstance(node, ast.AnnAssign)]
    phases = set(wire_pb2.Phase.values()) - {0, wire_pb2.PHASE_SERVING}
    fillings = {
        "shardline.{name}": Times(1, 2, 3, 4).stages(),
        "shardline.shard.{name}": re.findall(r'\._trace\("(\w+)"', source),
        "shardline.shard.{key}": [*step_parts, *(phase_name(p).replace(" ", "_") for p in phases)],
    }
    for name in re.findall(r'\.start_(?:as_current_)?span\(\s*f?"([^"]+)"', source):
        for filling in fillings.get(name, [""]):
            yield f"span {name.partition('{')[0]}{filling}"


def make_facts(makefile):
    for targets in re.findall(r"^([a-z][a-z0-9 -]*):(?!=)", makefile, re.M):
        yield from (f"make {target}" for target in targets.split())


def chart_facts(values, prefix=""):
    for key, value in values.items():
        yield f"chart {prefix}{key}: {type(value).__name__}"
        if isinstance(value, dict):
            yield from chart_facts(value, f"{prefix}{key}.")


if __name__ == "__main__":
    known = released() if RELEASED.exists() else set()
    facts = known | today()
    RELEASED.write_text(_HEADER + "".join(f"{fact}\n" for fact in sorted(facts)))
    print(f"Added {len(facts - known):,} facts of {ROOT} to {RELEASED}.")
