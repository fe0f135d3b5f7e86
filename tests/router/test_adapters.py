import json

import click
import pytest
from click.testing import CliRunner

from shardline.cli.options import build, settings_options
from shardline_router.errors import StartError
from shardline_router.settings import RouterSettings
from tests.router.folders import resolve, write


def parse(*flags, **env):
    @click.command()
    @settings_options(RouterSettings)
    def command(**values):
        click.echo(json.dumps(build(RouterSettings, values).lora))

    return CliRunner().invoke(command, ["base", *flags], env=env).output


def test_flags_and_the_variable_keep_spaces_commas_and_equals_signs_in_paths():
    paths = {"sql": "/my runs/lr=3", "acme/chat": "/a,b"}
    flags = [f"{name}={path}" for name, path in paths.items()]
    assert json.loads(parse("--lora", flags[0], "--lora", flags[1])) == paths
    assert json.loads(parse(SHARDLINE_LORA=",".join(flags))) == paths


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora /some/path", "as in NAME=PATH"),
        ("--lora =/some/path", "as in NAME=PATH"),
        ("--lora A=x --lora A=y", "two adapters are named 'A'"),
        ("--lora base=x", "'base' is the name of the base model"),
        ("--lora tiny=x --served-model-name tiny", "'tiny' is the name of the base model"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, message):
    output = parse(*flags.split())
    assert "Error: --lora is" in output
    assert message in output


def test_shards_are_told_each_adapter_in_order_and_a_changed_one_has_a_new_revision(
    llama, tmp_path
):
    paths = {"z": tmp_path / "r=8 run", "a": tmp_path / "other"}
    for rank, path in enumerate(paths.values()):
        write(path / "adapter_config.json", r=rank)
    model = resolve(llama, lora=paths)
    first, second = model.spec.adapters
    assert (first.name, first.source, first.config_json) == ("z", str(paths["z"]), '{"r": 0}')
    assert first.revision != second.revision
    assert [*map(model.adapter, ["", str(llama), "z", "a"])] == [0, 0, 1, 2]


def test_a_path_that_holds_no_adapter_is_refused(llama, tmp_path):
    with pytest.raises(StartError, match=r"--lora a: .*missing' is neither a folder"):
        resolve(llama, lora={"a": tmp_path / "missing"})
    with pytest.raises(StartError, match=r"--lora a: .* has no adapter_config\.json"):
        resolve(llama, lora={"a": tmp_path})
