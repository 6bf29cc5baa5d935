"""Writes the data of `sft_bookings.toml` and `dpo_brevity.toml`. Each validation file has cities of its own."""

import json
import random
import sys
from pathlib import Path

CITIES = {
    "train": ["Oslo", "Paris", "Rome", "Lima", "Cairo", "Tokyo", "Berlin", "Madrid", "Delhi", "Boston"],
    "validation": ["Vienna", "Sydney", "Dublin", "Seoul"],
}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
NAMES = ["Ana", "Ben", "Kim", "Omar", "Lena", "Raj", "Eva", "Tom"]
REQUESTS = [
    "Book {seats} seats to {city} on {day}.",
    "On {day}, {seats} of us fly to {city}.",
    "{city}, {day}, {seats} people please.",
    "I need {seats} tickets for {day} to {city}.",
]
FACTS = [
    ("{name} flies to {city} on {day}. Where to?", "{city}."),
    ("{name} flies to {city} on {day}. When?", "On {day}."),
    ("{name} flies to {city} on {day}. Who flies?", "{name}."),
]
PADDING = ["Great question! {}", "Well, let me see. {}", "{} Hope that helps!", "Sure thing! {}", "{} Anything else?"]


def booking(draw, cities):
    """A chat in OpenAI's form: a request, and its fields as JSON."""
    fields = {"city": draw.choice(cities), "day": draw.choice(DAYS), "seats": draw.randint(2, 9)}
    request = draw.choice(REQUESTS).format(**fields)
    return {"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": json.dumps(fields)}]}


def preference(draw, cities):
    """A question, its plain answer, and the same answer with padding."""
    fields = {"name": draw.choice(NAMES), "city": draw.choice(cities), "day": draw.choice(DAYS)}
    question, answer = (text.format(**fields) for text in draw.choice(FACTS))
    return {"prompt": question, "chosen": answer, "rejected": draw.choice(PADDING).format(answer)}


def write(root):
    draw = random.Random(0)
    for name, make, counts in [("bookings", booking, (40, 16)), ("brevity", preference, (24, 16))]:
        (root / name).mkdir(exist_ok=True)
        for (split, cities), count in zip(CITIES.items(), counts, strict=True):
            lines = [json.dumps(make(draw, cities)) + "\n" for _ in range(count)]
            (root / name / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
