import click
import pytest

from shardline.cli import main
from shardline.cli.options import build
from shardline.settings import ServeSettings

CHOICES = [
    (name, choice)
    for name, field in ServeSettings.model_json_schema()["properties"].items()
    for form in field.get("anyOf", [field])
    for choice in form.get("enum", ())
]


@pytest.mark.parametrize(("name", "choice"), CHOICES)
def test_every_choice_of_a_setting_can_be_given_as_a_flag(name, choice):
    serve = main.get_command(click.Context(main), "serve")
    given = serve.make_context("serve", ["a-model", f"--{name.replace('_', '-')}", choice]).params
    assert getattr(build(ServeSettings, given), name) == choice


@pytest.mark.parametrize(
    ("flags", "variable", "names"),
    [
        ([], "", []),
        ([], "my model, v2", ["my model, v2"]),
        ([], '["a", "b c"]', ["a", "b c"]),
        ([], "[1]", ["[1]"]),
        (["a", "b", "a"], "c", ["a", "b"]),
    ],
)
def test_a_model_has_one_name_or_several(monkeypatch, flags, variable, names):
    monkeypatch.setenv("SHARDLINE_SERVED_MODEL_NAME", variable)
    serve = main.get_command(click.Context(main), "serve")
    given = serve.make_context("serve", ["m", *(f"--served-model-name={n}" for n in flags)]).params
    assert build(ServeSettings, given).served_model_name == names
