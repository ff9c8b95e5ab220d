"""Prune, distil, quantize and evaluate: tune run tt_ext/compress --config NAME [key=value ...]"""

from tt_ext.api import compress
from tt_ext.cli.recipe_arguments import parse_recipe_arguments
from tt_ext.runtime.exits import plain_errors

if __name__ == "__main__":
    with plain_errors():
        compress(*parse_recipe_arguments("compress", __doc__))
