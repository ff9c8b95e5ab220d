"""From a config name and overrides to a checked, typed config."""
