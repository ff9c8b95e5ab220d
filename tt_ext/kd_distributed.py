"""Distil a teacher into a student: tune run tt_ext/kd_distributed --config NAME [key=value ...]"""

from tt_ext.api import distill
from tt_ext.cli.recipe_arguments import parse_recipe_arguments
from tt_ext.runtime.exits import plain_errors

if __name__ == "__main__":
    with plain_errors():
        distill(*parse_recipe_arguments("kd_distributed", __doc__))
