"""The teacher answers the prompts: tune run tt_ext/generate --config NAME data=PROMPTS generate.output=FILE.jsonl"""

from tt_ext.api import generate
from tt_ext.cli.recipe_arguments import parse_recipe_arguments
from tt_ext.runtime.exits import plain_errors

if __name__ == "__main__":
    with plain_errors():
        generate(*parse_recipe_arguments("generate", __doc__))
