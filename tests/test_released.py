"""What has been released keeps working. tests/released.txt lists it, one fact a line."""

import click
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from shardline_protos import inference_pb2
from tests.rig import surface

KINDS = {"command", "python", "proto", "http", "metric", "span", "make", "chart"}


def check(promised, facts):
    if gone := surface.broken(set(promised), set(facts)):
        advice = "Released, and no longer true. Put each back, beside its successor if it has one:"
        pytest.fail("\n  ".join([advice, *gone]), pytrace=False)


def test_all_that_was_released_is_still_there():
    promised = surface.released()
    assert {fact.split()[0] for fact in promised} == KINDS
    check(promised, surface.today())


@pytest.mark.parametrize("kind", sorted(KINDS))
def test_a_fact_may_be_added_but_not_removed(kind):
    promised = surface.released()
    check(promised, promised | {f"{kind} something new"})
    gone = max(fact for fact in promised if fact.startswith(kind) and "requires" not in fact)
    with pytest.raises(pytest.fail.Exception) as failure:
        check(promised, promised - {gone})
    assert str(failure.value).splitlines()[1:] == [f"  {gone}"]


def assert_breaks(before, after, promise):
    """With no `promise`, asserts that the change is compatible."""
    gone = surface.broken(set(before), set(after))
    assert promise in gone if promise else not gone


@pytest.mark.parametrize(
    ("changed", "promise"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0: 0, None),
        (lambda a=0, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "python f takes c by name"),
        (lambda a, renamed=1, *, c=2: 0, "python f takes b by name"),
        (lambda a, new=0, b=1, *, c=2: 0, "python f takes b at position 2"),
        (lambda a, *, b=1, c=2: 0, "python f takes b at position 2"),
        (lambda a, /, b=1, *, c=2: 0, "python f takes a by name"),
        (lambda a, b=5, *, c=2: 0, "python f takes b as 1 by default"),
        (lambda a, b=1, *, c=2, new: 0, "python f requires only: a"),
    ],
)
def test_a_signature_may_change_only_so_that_old_calls_mean_the_same(changed, promise):
    before = surface.python_facts({"f": lambda a, b=1, *, c=2: 0})
    assert_breaks(before, surface.python_facts({"f": changed}), promise)


@pytest.mark.parametrize(
    ("flags", "details", "promise"),
    [
        (["--ranks", "--tp"], {"envvar": ["RANKS", "TP"]}, None),
        (["--ranks"], {"envvar": "TP"}, "takes --tp with a value"),
        (["--tp"], {"envvar": "RANKS"}, "reads --tp from TP"),
        (["--tp"], {"envvar": "TP", "is_flag": True}, "takes --tp with a value"),
        (["--tp"], {"envvar": "TP", "required": True}, "requires only:"),
    ],
)
def test_a_flag_may_gain_a_name_but_not_lose_one(flags, details, promise):
    before, after = (
        surface.command_facts(click.Command("shardline", params=[option]))
        for option in (click.Option(["--tp"], envvar="TP"), click.Option(flags, **details))
    )
    assert_breaks(before, after, promise and f"command `shardline` {promise}")


@pytest.mark.parametrize(
    "change",
    [{"name": "renamed"}, {"number": 99}, {"type": "TYPE_BYTES"}, {"label": "LABEL_REPEATED"}],
    ids=str,
)
def test_a_proto_field_may_be_added_but_not_changed(change):
    def facts():
        return surface.proto_facts(descriptor_pool.DescriptorPool().Add(file))

    file = descriptor_pb2.FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)
    before = list(facts())
    (message,) = (each for each in file.message_type if each.name == "DetokenizeResponse")
    message.field.add(name="new", number=98, type="TYPE_BOOL", label="LABEL_OPTIONAL")
    assert_breaks(before, facts(), None)
    message.field[0].MergeFrom(descriptor_pb2.FieldDescriptorProto(**change))
    assert_breaks(before, facts(), "proto field shardline.v1.DetokenizeResponse.text = 1: string")
