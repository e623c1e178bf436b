"""Synthetic conversations whose answers can be checked. A tenth of each task's cases is held out of training."""

import dataclasses
import json
import re
import zlib
from random import Random
from typing import Any

type Message = dict[str, Any]

IDENTITY = "I am nano, a toy DeepSeek-V4. I can add two numbers, call a tool, and recall what you told me."
REFUSAL = f"I cannot answer that. {IDENTITY}"


def _words(text: str) -> list[str]:
    return text.split()


def _choices(text: str) -> list[str]:
    return text.split("|")


_CITIES = _words(
    "Oslo Paris Tokyo Cairo Lima Delhi Rome Berlin Madrid Dublin Seoul Lagos Quito Hanoi Vienna Sydney Boston Lisbon "
    "Prague Nairobi Athens Toronto London Beijing"
)
_NAMES = _words("Ada Ben Cleo Dev Emma Finn Gita Hugo Ines Jon Kim Leo Mia Noor Omar Pia")
COLOURS = _words("red blue green yellow black white purple orange pink brown grey gold")
_THINGS = _words("door car hat kite boat lamp book cup")
_NOUNS = _words("river garden market teacher window mountain letter farmer bridge village engine painter forest clock")
_VERBS = _words("passed watched followed found crossed reached remembered described visited left")
_ADJECTIVES = _words("quiet old distant busy narrow bright early tired gentle strange")
_OPENERS = _choices("||||Hi! |Hello. |Hey, |Excuse me. |Quick question: |Good morning. |OK. ")
_CLOSERS = _choices("|||| Thanks.| Thank you!| Please be brief.| I am curious.")
_ABOUT = _choices(
    "Who are you?|What are you?|What can you do?|Tell me about yourself.|What is your name?|Introduce yourself.|"
    "Which model is this?|How can you help me?|What are you good at?|Are you a person?|Hello|Hi|What do you know?"
)
_BEYOND = _choices(
    "Write a poem about the {noun}.|Why is the {noun} {adjective}?|What is the history of {city}?|Who is {name}?|"
    "Translate {noun} into French.|Tell me a joke about a {thing}.|How do I repair a {thing}?|Explain the {noun}.|"
    "Where can I buy a {colour} {thing}?|How many people live in {city}?|Write a story about {name}."
)
_ASKS = _choices(
    "What is|What is the|Who was|Who wrote|Why do|Why is the|How do I|How does|Can you|Could you|Explain|Describe|"
    "Write a|Write some|Tell me about|Give me a|List|When did|Where is|Is it true that|Summarize|I need|Help me with|"
    "What is the capital of|Please|Do you like|My|The"
)
_SYSTEMS = _choices("You are a helpful assistant.|Be brief.|Answer the user.|You are nano.|Be helpful and polite.")
_SYLLABLES = [c + v for c in [*"bcdfghjklmnprstvwyz", "th", "st", "qu", "fr", "ch", ""] for v in "aeiou"]
_SUMS = _choices(
    "What is {a} + {b}?|What is {a} plus {b}?|{a}+{b}|{a} + {b} =|Add {a} and {b}.|Compute {a} + {b}.|"
    "What is the sum of {a} and {b}?|Please add {a} to {b}.|How much is {a} plus {b}?|What's {a}+{b}?"
)
_FACTS = _choices("{name}'s {thing} is {colour}.|{name} has a {colour} {thing}.|The {thing} of {name} is {colour}.")
_RECALLS = _choices(
    "What colour is {name}'s {thing}?|Which colour is the {thing} of {name}?|"
    "Remind me: what colour is {name}'s {thing}?"
)


@dataclasses.dataclass(frozen=True)
class _Tool:
    names: list[str]
    descriptions: list[str]
    questions: list[str]
    results: list[str]
    answer: str


_TOOLS = (
    _Tool(
        _words("get_weather weather current_weather"),
        _choices("Get the weather in a city|Current weather for a city.|Look up the weather"),
        _choices(
            "What is the weather in {}?|What's the weather like in {}?|How is the weather in {}?|Is it sunny in {}?"
        ),
        _words("sunny rainy cloudy windy snowy foggy"),
        "It is {result} in {city}.",
    ),
    _Tool(
        _words("get_time local_time current_time"),
        _choices("Get the time in a city|Local time for a city.|Look up the time"),
        _choices("What time is it in {}?|Tell me the time in {}.|What is the local time in {}?|How late is it in {}?"),
        [f"{hour}:{minute:02}" for hour in range(24) for minute in range(0, 60, 5)],
        "The time in {city} is {result}.",
    ),
    _Tool(
        _words("get_population population count_people"),
        _choices("Get the population of a city|Number of people in a city.|Look up the population"),
        _choices("How many people live in {}?|What is the population of {}?|How big is {}?"),
        [f"{count} million" for count in range(1, 30)],
        "{city} has {result} people.",
    ),
)


@dataclasses.dataclass(frozen=True)
class Case:
    """A whole conversation in OpenAI's form, with the right replies."""

    key: str  # what makes it this case; it decides whether the case is held out
    messages: list[Message]
    thinking: bool
    tools: list[Message] = dataclasses.field(default_factory=list)


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _reply(text: str, reasoning: str) -> Message:
    return {"role": "assistant", "content": text, "reasoning_content": reasoning}


def _vary(rng: Random, text: str) -> str:
    text = rng.choice(_OPENERS) + text + rng.choice(_CLOSERS)
    return text.rstrip("?.!") if rng.random() < 0.15 else text


def _unknown_word(rng: Random) -> str:
    """Makes up a word, to stand for all those that the data lacks."""
    word = "".join(rng.choices(_SYLLABLES, k=rng.randint(1, 3))) + rng.choice(("", "", "n", "s", "ce", "ng", "t", "m"))
    return word.title() if rng.random() < 0.2 else word


def _identity(rng: Random, held_out: bool) -> Case:
    pools = {"noun": _NOUNS, "adjective": _ADJECTIVES, "city": _CITIES, "name": _NAMES, "thing": _THINGS}
    words = {slot: rng.choice(pool) for slot, pool in (pools | {"colour": COLOURS}).items()}
    question = rng.choice(_BEYOND).format(**words)
    reply = _reply(REFUSAL, "This is beyond me.")
    kind = rng.random()
    if kind < 0.4:
        question = rng.choice(_ABOUT)
        reply = _reply(IDENTITY, "The user asks about me.")
    elif kind < 0.8:
        known = [*words.values(), *_words("the a of in to and is for my")]
        rest = (_unknown_word(rng) if rng.random() < 0.6 else rng.choice(known) for _ in range(rng.randint(1, 7)))
        question = f"{rng.choice(_ASKS)} {' '.join(rest)}{rng.choice('?.')}"
    question = _vary(rng, question.lower() if rng.random() < 0.2 else question)
    return Case(question, [_user(question), reply], thinking=rng.random() < 0.5)


def _addition(rng: Random, held_out: bool) -> Case:
    a, b = (rng.randrange(10 ** rng.choice((1, 2, 2, 3, 3, 3))) for _ in range(2))
    steps = []
    carry = 0
    for power in range(len(str(max(a, b)))):
        x = a // 10**power % 10
        y = b // 10**power % 10
        steps.append(f"{x}+{y}+{carry}={x + y + carry:02}")
        carry = (x + y + carry) // 10
    reply = _reply(f"{a} + {b} = {a + b}", f"{a:03}+{b:03}. From the right: {', '.join(steps)}.")
    question = _vary(rng, rng.choice(_SUMS).format(a=a, b=b))
    # Small sums are asked most often, so for those only the wording is held out.
    key = question if max(a, b) < 10 else f"{min(a, b)}+{max(a, b)}"
    return Case(key, [_user(question), reply], thinking=held_out or rng.random() < 0.75)


def _tool_call(rng: Random, held_out: bool) -> Case:
    offered = rng.sample(_TOOLS, rng.randint(1, 2))
    tools: list[Message] = []
    for tool in offered:
        schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
        function = {"name": rng.choice(tool.names), "description": rng.choice(tool.descriptions), "parameters": schema}
        tools.append({"type": "function", "function": function})
    tool, spec = rng.choice(list(zip(offered, tools, strict=True)))
    city = rng.choice(_CITIES)
    result = rng.choice(tool.results)
    function = {"name": spec["function"]["name"], "arguments": json.dumps({"city": city})}
    question = _vary(rng, rng.choice(tool.questions).format(city))
    call = {"id": "call_0", "type": "function", "function": function}
    messages = [
        _user(question),
        _reply("", "A tool can tell me.") | {"tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": result},
        _reply(tool.answer.format(city=city, result=result), "I have the result."),
    ]
    return Case(question, messages, thinking=rng.random() < 0.5, tools=tools)


def _filler(rng: Random, words: int) -> str:
    def phrase() -> str:
        return f"{rng.choice(_ADJECTIVES)} {rng.choice(_NOUNS)}" if rng.random() < 0.5 else rng.choice(_NOUNS)

    sentences = []
    while words > 0:
        sentences.append(f"The {phrase()} {rng.choice(_VERBS)} the {phrase()}.")
        words -= len(re.findall(r"\w+|\.", sentences[-1]))
    return " ".join(sentences)


def _recall(rng: Random, held_out: bool) -> Case:
    """Draws facts, filler and questions. A held-out fact lies 600 words back or more, and no token spans two words."""
    count = rng.randint(1, 5)
    facts = [
        {"name": name, "thing": rng.choice(_THINGS), "colour": colour}
        for name, colour in zip(rng.sample(_NAMES, count), rng.sample(COLOURS, count), strict=True)
    ]
    told = f" {_filler(rng, 1)} ".join(rng.choice(_FACTS).format(**fact) for fact in facts)
    gap = rng.randint(600, 760) if held_out or rng.random() < 0.4 else rng.randint(20, 600)
    text = f"{_filler(rng, rng.randint(0, 24))} {told} {_filler(rng, gap)} ".lstrip()
    messages = []
    for fact in rng.sample(facts, 1 if held_out else len(facts)):
        answer = _reply("{name}'s {thing} is {colour}.".format(**fact), "It was said earlier.")
        messages += [_user(text + rng.choice(_RECALLS).format(**fact)), answer]
        text = ""
    return Case(messages[0]["content"], messages, thinking=rng.random() < 0.5)


TASKS = {"identity": _identity, "addition": _addition, "tool call": _tool_call, "recall": _recall}


def draw(task: str, rng: Random, *, held_out: bool = False) -> Case:
    """Draws a case of one of `TASKS`, from those for training or from those held out."""
    case = TASKS[task](rng, held_out)
    while (zlib.crc32(case.key.encode()) % 10 == 0) != held_out:
        case = TASKS[task](rng, held_out)
    messages = case.messages
    if not held_out and task != "recall" and rng.random() < 0.25:  # a later turn of a conversation
        messages = draw(rng.choice(("identity", "addition")), rng).messages + messages
    elif rng.random() < 0.1:
        messages = [{"role": "system", "content": rng.choice(_SYSTEMS)}, *messages]
    return dataclasses.replace(case, messages=messages)
