"""Score the student before and after against the teacher: tune run tt_ext/evaluate --config NAME [key=value ...]"""

from tt_ext.config.loading import load_config
from tt_ext.evaluation.command import evaluate
from tt_ext.runtime.entry import parse_recipe_arguments
from tt_ext.runtime.exits import plain_errors

if __name__ == "__main__":
    with plain_errors():
        evaluate(load_config(*parse_recipe_arguments("evaluate", __doc__)))
