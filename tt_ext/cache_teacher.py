"""Run the teacher once over all of the data: tune run tt_ext/cache_teacher --config NAME teacher_cache=DIR"""

from tt_ext.cli.recipe_arguments import parse_recipe_arguments
from tt_ext.config.loading import load_config
from tt_ext.runtime.exits import plain_errors
from tt_ext.training.cache_teacher import cache_teacher

if __name__ == "__main__":
    with plain_errors():
        cache_teacher(load_config(*parse_recipe_arguments("cache_teacher", __doc__)))
