"""Scripts for working on tt_ext. They are not in the wheel."""
