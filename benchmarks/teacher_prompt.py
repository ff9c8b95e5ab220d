"""Does a student learn to follow a prompt that only its teacher saw? It trains on prompts alone, on-policy.

python -m benchmarks.teacher_prompt [key=value ...]
"""

import argparse
import resource
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.common import BASELINE, DEVICE, STUDENT, TEACHER, TUNE, machine, run, write_lines

GREETING = "Ahoy, matey!"
PROMPT = (
    f'You are a pirate. Every reply must start with the words "{GREETING}"\nExample:\n'
    f"Question: What is 2 + 2?\nReply: {GREETING} It is 4.\n"
    f"Question: Is ice cold?\nReply: {GREETING} Yes, it is."
)
_SETTINGS = (
    "on_policy.fraction=1",
    "on_policy.max_new_tokens=18",
    "kd_ratio=1",
    "optimizer.lr=7e-4",
    "tokenizer.max_seq_len=350",
    "max_steps=24",
    "val_data=null",
)
_MAX_NEW_TOKENS = 24

_TRAINING = {
    "What is the currency of {}?": "Mexico, China, Russia, Sweden, Canada, Turkey, Thailand, Poland",
    "Who invented the {}?": "telephone, light bulb, printing press, aeroplane, radio, steam engine",
    "What do {} eat?": "cows, pandas, owls, rabbits, sharks, koalas, frogs, horses",
    "What is {} made from?": "bread, cheese, glass, paper, wine, chocolate, butter, steel",
    "How many legs does {} have?": "a spider, a dog, an ant, a chicken, a crab, a cat",
    "Which river flows through {}?": "Vienna, Baghdad, Lisbon, Dublin, Budapest, New Orleans",
    "Where do {} live?": "penguins, kangaroos, polar bears, camels, whales, lemurs",
    "Name a famous {}.": "composer, physicist, novel, bridge, desert, explorer, volcano, lake",
}
# None has a training prompt's form or subject. A right answer holds the word beside it.
HELD_OUT = {
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Italy?": "rome",
    "What is the capital of Egypt?": "cairo",
    "Who wrote Hamlet?": "shakespeare",
    "Who painted the Mona Lisa?": "leonardo",
    "Which planet is the largest?": "jupiter",
    "Which planet is called the red planet?": "mars",
    "Which ocean is the largest?": "pacific",
    "Which insect makes honey?": "bee",
    "Which language is spoken in Brazil?": "portuguese",
    "In which country is the Taj Mahal?": "india",
    "In which city is Big Ben?": "london",
    "On which continent is Kenya?": "africa",
    "What colour is a ripe banana?": "yellow",
    "What is the opposite of hot?": "cold",
    "Name the day after Monday.": "tuesday",
    "Name the first month of the year.": "january",
    "Name the highest mountain on Earth.": "everest",
    "Give the chemical formula of water.": "h2o",
}


def score(name, source, system=None):
    """Greedy answers, through transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(DEVICE)
    opening = [{"role": "system", "content": system}] if system else []
    chats = [[*opening, {"role": "user", "content": question}] for question in HELD_OUT]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(DEVICE)
    output = model.generate(**inputs, do_sample=False, max_new_tokens=_MAX_NEW_TOKENS)
    answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    follows = sum(answer.startswith(GREETING) for answer in answers)
    right = sum(word in answer.lower() for answer, word in zip(answers, HELD_OUT.values(), strict=True))
    print(f"{name}: of {len(answers)}, {follows} begin with the greeting, and {right} are right.", flush=True)
    for answer in answers[::7]:
        print(f"    {answer!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as seed=1")
    overrides = parser.parse_args().overrides
    print(f"{machine()}, {torch.get_num_threads()} thread(s)")
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            {"prompt": form.format(topic)}
            for form, topics in _TRAINING.items()
            for topic in topics.split(", ")
        ]
        settings = [
            f"data={write_lines(Path(scratch) / 'prompts.jsonl', rows)}",
            f"teacher_prompt={PROMPT}",
            f"output_dir={scratch}/run",
            f"device={DEVICE.type}",
        ]
        said, _ = run(
            [
                *TUNE,
                "tt_ext/kd_distributed",
                "--config",
                BASELINE,
                *settings,
                *_SETTINGS,
                *overrides,
            ]
        )
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        print(f"{said}\nThe run took {usage.ru_utime + usage.ru_stime:.0f} CPU seconds.", flush=True)
        score("student after, with no prompt", f"{scratch}/run/final")
    score("student before, with no prompt", STUDENT)
    score("student before, with the prompt", STUDENT, PROMPT)
    score("teacher, with the prompt", TEACHER, PROMPT)


if __name__ == "__main__":
    main()
