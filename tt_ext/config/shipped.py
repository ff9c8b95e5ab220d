"""The configs that come with tt_ext and with torchtune."""

from pathlib import Path

from tt_ext.errors import UserError, suggest

PACKAGE = Path(__file__).resolve().parent.parent


def shipped_configs() -> dict[str, Path]:
    # A wheel has them inside the package; a clone has them beside it.
    folder = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str) -> Path:
    """A file of that name if there is one, else the shipped config, else torchtune's, as `tune ls` names it."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = shipped_configs()
    stem = name.removesuffix(".yaml")
    if stem in shipped:
        return shipped[stem]
    # Imported here: it is slow, and `tt-ext cp` rarely needs it.
    from tt_ext.runtime.torchtune_internals import stock_configs

    if stem in (stock := stock_configs()):
        return stock[stem]
    choices = [key for key in stock if "KD" in key or "distillation" in key] if "/" in stem else shipped
    raise UserError(f"'{name}' is neither a file nor a shipped config. {suggest(stem, choices)}")
