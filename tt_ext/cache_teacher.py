"""Run the teacher once over all of the data: tune run tt_ext/cache_teacher --config NAME teacher_cache=DIR"""

from tt_ext.commands.cache import cache_teacher
from tt_ext.config.loading import load_config
from tt_ext.distributed.exits import plain_errors
from tt_ext.utils.recipe_arguments import parse_recipe_arguments

if __name__ == "__main__":
    with plain_errors():
        cache_teacher(load_config(*parse_recipe_arguments("cache_teacher", __doc__)))
