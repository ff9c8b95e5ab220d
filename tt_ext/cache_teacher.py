"""Run the teacher once over all of the data: tune run tt_ext/cache_teacher --config NAME teacher_cache=DIR"""

from tt_ext.api import cache_teacher
from tt_ext.cli.recipe_arguments import parse_recipe_arguments
from tt_ext.runtime.exits import plain_errors

if __name__ == "__main__":
    with plain_errors():
        cache_teacher(*parse_recipe_arguments("cache_teacher", __doc__))
