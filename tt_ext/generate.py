"""The teacher answers the prompts: tune run tt_ext/generate --config NAME data=PROMPTS generate.output=FILE.jsonl"""

from tt_ext.commands.generate.command import generate
from tt_ext.config.loading import load_config
from tt_ext.distributed.exits import plain_errors
from tt_ext.utils.recipe_arguments import parse_recipe_arguments

if __name__ == "__main__":
    with plain_errors():
        generate(load_config(*parse_recipe_arguments("generate", __doc__)))
