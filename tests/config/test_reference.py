"""The docs name every key, component and public name that there is, and no other."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest
import yaml
from support.processes import REPOSITORY

from tt_ext.config.schema import Config
from tt_ext.config.shipped import shipped_configs

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]
# hf_tokenizer accepts these, so that a block that named one of torchtune's tokenizers may keep them.
FROM_TORCHTUNE = (
    "path",
    "merges_file",
    "merges_path",
    "vocab_path",
    "special_tokens_path",
    "prompt_template",
)
COMPONENTS = {
    "model": "tt_ext.models.from_pretrained",
    "teacher_model": "tt_ext.teacher.from_pretrained",
    "tokenizer": "tt_ext.data.hf_tokenizer",
    "dataset": "tt_ext.data.auto_dataset",
    "kd_loss": "tt_ext.losses.DistillLoss",
}


def page(name):
    return (REPOSITORY / "docs" / name).read_text()


def defaults(schema, prefix=""):
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(field.default):
            yield from defaults(field.default, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.default


def test_the_config_reference_is_in_step_with_the_schema():
    expected = dict(defaults(Config))
    for key, path in COMPONENTS.items():
        for name, parameter in inspect.signature(pkgutil.resolve_name(path)).parameters.items():
            if name != "tokenizer" and name not in FROM_TORCHTUNE:
                expected[f"{key}.{name}"] = parameter.default
    listed = dict(re.findall(r"^\| `([\w.]+)` \| ([^|]*?) ?\|", page("config.md"), re.MULTILINE))
    assert listed.keys() == expected.keys()
    for key, default in expected.items():
        if default not in (dataclasses.MISSING, inspect.Parameter.empty):
            assert yaml.safe_load(listed[key].strip("`")) == default, key


def test_the_public_names_are_those_that_are_listed():
    packages = ["attention", "data", "guard", "losses", "models", "teacher", "training"]
    exported = {
        f"tt_ext.{p}.{name}" for p in packages for name in importlib.import_module(f"tt_ext.{p}").__all__
    }
    assert set(re.findall(r"^\| `(tt_ext[\w.]+)", page("api.md"), re.MULTILINE)) == exported | {
        "tt_ext.errors.UserError"
    }


def test_the_table_of_configs_has_them_all():
    assert set(re.findall(r"^\| `(\S+_to_\S+)`", page("gpus.md"), re.MULTILINE)) == shipped_configs().keys()


@pytest.mark.parametrize("file", PAGES, ids=lambda file: file.name)
def test_links_lead_somewhere(file):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", file.read_text())
    assert [target for target in targets if not (file.parent / target).exists()] == []
