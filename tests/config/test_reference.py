"""The docs name every key, component and public name that there is, and no other."""

import dataclasses
import importlib
import re

import pytest
import yaml
from support.processes import REPOSITORY

from tools import config_reference
from tt_ext.config.loading import load_config
from tt_ext.config.shipped import shipped_configs

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def page(name):
    return (REPOSITORY / "docs" / name).read_text(encoding="utf-8")


def test_the_config_reference_is_up_to_date():
    assert page("config.md") == config_reference.render(), "Run `make config-docs`."


def test_the_config_reference_has_a_row_for_every_key_and_its_default(tmp_path):
    """Compares with a loaded config, so that a key which the generator misses is noticed."""
    (tmp_path / "c.yaml").write_text("student: a/b\nteacher: c/d\ndata: e.jsonl\noutput_dir: out\n")
    config = load_config(str(tmp_path / "c.yaml"))
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `?([^|`]*)`? \|", page("config.md"), re.MULTILINE))
    for key, value in flattened(dataclasses.asdict(config)):
        if key not in ("student", "teacher", "data", "output_dir"):
            assert yaml.safe_load(listed[key]) == value, key
    assert (listed["model.source"], listed["kd_loss.beta"]) == ("${student}", "0.5")


def flattened(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and "_component_" not in value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value["_component_"] if isinstance(value, dict) else value


def test_the_public_names_are_those_that_are_listed():
    packages = ["attention", "data", "guard", "losses", "models", "teacher", "training", "api"]
    exported = {
        f"tt_ext.{p}.{name}" for p in packages for name in importlib.import_module(f"tt_ext.{p}").__all__
    }
    assert set(re.findall(r"`(tt_ext\.\w+\.\w+)", page("api.md"))) == exported | {"tt_ext.errors.UserError"}


def test_the_table_of_configs_has_them_all():
    assert (
        set(re.findall(r"^\| `(\S+_to_\S+|\S+_compress)`", page("gpus.md"), re.MULTILINE))
        == shipped_configs().keys()
    )


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
        target = file.parent / path if path else file
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
