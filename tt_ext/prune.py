"""Cut a smaller model out of the teacher: tune run tt_ext/prune --config NAME prune.params=3B [key=value ...]"""

from tt_ext.api import prune
from tt_ext.cli.recipe_arguments import parse_recipe_arguments
from tt_ext.runtime.exits import plain_errors

if __name__ == "__main__":
    with plain_errors():
        prune(*parse_recipe_arguments("prune", __doc__))
