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
