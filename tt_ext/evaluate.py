"""Score the student before and after against the teacher: tune run tt_ext/evaluate --config NAME [key=value ...]"""

from tt_ext.commands.evaluate.command import evaluate
from tt_ext.config.loading import load_config
from tt_ext.distributed.exits import plain_errors
from tt_ext.utils.recipe_arguments import parse_recipe_arguments

if __name__ == "__main__":
    with plain_errors():
        evaluate(load_config(*parse_recipe_arguments("evaluate", __doc__), of_run=True))
