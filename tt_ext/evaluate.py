"""Score the student before and after against the teacher: tune run tt_ext/evaluate --config NAME [key=value ...]"""

from tt_ext.api import evaluate
from tt_ext.cli.recipe_arguments import parse_recipe_arguments
from tt_ext.runtime.exits import plain_errors

if __name__ == "__main__":
    with plain_errors():
        evaluate(*parse_recipe_arguments("evaluate", __doc__))
