"""Replies fed by hand, for exact control of how they are damaged, and of where they are split and cut."""

import itertools
import json
import random
import re

import pytest

from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.server.routes.chat.reply import ChatReply
from dsv4jax.server.routes.chat.request import read_prompt
from dsv4jax.server.routes.chat.schema import ChatRequest
from tests.server.by_hand import MESSAGES, RESPONSES, chat_format, prepare
from tests.server.harness import DSML, HI, as_v41, calls, events, invoke, summary, tool


def schema(**types):
    return {"type": "object", "properties": {name: {"type": kind} for name, kind in types.items()}}


SCHEMAS = {
    "ship": schema(port="string", day="string"),
    "weigh": schema(crates="array", label="string", tare="number"),
    "ping": schema(),
}
TOOLS = [tool(name, parameters) for name, parameters in SCHEMAS.items()]
PARAMS = SamplingParams()
BOTH = [("ship", {"port": "Bergen", "day": "Monday"})]


class Form:
    """One release's format. Tests write V4's tags, which `spell` turns into the release's own."""

    def __init__(self, encoder):
        self.encoder = encoder
        self.chat = chat_format(encoder=encoder)
        self.prompt = read_prompt(ChatRequest(messages=HI, tools=TOOLS), self.chat)
        self.spell = as_v41 if encoder == "v41" else str

    def encode(self, text):
        return self.chat.vocabulary.encode(text)

    def new_reply(self, stream):
        return ChatReply(ChatRequest(messages=HI, stream=stream), chat=self.chat, prompt=self.prompt, params=PARAMS)

    def streamed(self, pieces, finish_reason="stop"):
        reply = self.new_reply(stream=True)
        results = [*(Result(list(piece)) for piece in pieces), Result(finish_reason=finish_reason)]
        choices = [chunk["choices"][0] for result in results for chunk in events(reply.feed(0, result))]
        return summary([choice["delta"] for choice in choices], choices[-1]["finish_reason"])

    def whole(self, ids, finish_reason="stop"):
        reply = self.new_reply(stream=False)
        reply.feed(0, Result(ids, finish_reason=finish_reason))
        (choice,) = reply.body()["choices"]
        return summary([choice["message"]], choice["finish_reason"])


@pytest.fixture(scope="module", params=["first", "v41"])
def form(request):
    return Form(request.param)


def parsed_calls(turn):
    return [(name, json.loads(arguments)) for name, arguments in turn["calls"]]


def markup(text):
    """Expands a shorthand in which `{{` opens a tag and `{{/` a closing one."""
    return text.replace("{{/", f"</{DSML}").replace("{{", f"<{DSML}")


def block(body, name="ship"):
    return f'\n\n{{{{tool_calls>\n{{{{invoke name="{name}">\n{body}\n{{{{/invoke>\n{{{{/tool_calls>'


PORT = '{{parameter name="port" string="true">Bergen{{/parameter>'
DAY = '{{parameter name="day" string="true">Monday{{/parameter>'
UNCLOSED = PORT.removesuffix("{{/parameter>")
HOLDS_TAGS = [markup('a{{/parameter>{{/invoke>{{parameter name="tare" string="false">')]


def as_json(text, name="crates"):
    return block(f'{{{{parameter name="{name}" string="false">{text}{{{{/parameter>', "weigh")


SLIPS = {
    "unclosed": (block(f"{UNCLOSED}\n{DAY}"), BOTH),
    "unclosed on one line": (block(UNCLOSED + DAY), BOTH),
    "closed as a call": (block(f"{UNCLOSED}{{{{/invoke>\n{DAY}"), BOTH),
    "bare text as JSON": (block(f"{PORT.replace('true', 'false')}\n{DAY}"), BOTH),
    "no string attribute": (block(f"{PORT}\n{DAY}".replace(' string="true"', "")), BOTH),
    "no quotes": (block(f"{PORT}\n{DAY}".replace('"', "")), BOTH),
    "JSON body": (block('{"port": "Bergen", "day": "Monday"}'), BOTH),
    "repeated parameter": (block(f"{PORT}\n{PORT}\n{DAY}"), BOTH),
    "second value": (
        block(f"{PORT}\n{PORT.replace('Bergen', 'Oslo')}"),
        [("ship", {"port": "Bergen", "port_2": "Oslo"})],
    ),
    "all on one line": ("Sure." + block(PORT + DAY).replace("\n", ""), BOTH),
    "JSON holds tags": (as_json(json.dumps(HOLDS_TAGS, ensure_ascii=False)), [("weigh", {"crates": HOLDS_TAGS})]),
    "JSON string unclosed": (as_json('["a'), [("weigh", {"crates": '["a'})]),
    "JSON line break": (as_json('["a\nb"]'), [("weigh", {"crates": ["a\nb"]})]),
    "NaN": (as_json("NaN", "tare"), [("weigh", {"tare": "NaN"})]),
    "empty JSON": (as_json("", "tare"), [("weigh", {"tare": ""})]),
    "string holds a tag": (
        block(PORT.replace("Bergen", "end it with {{/parameter> or </invoke>\n")),
        [("ship", {"port": markup("end it with {{/parameter> or </invoke>\n")})],
    ),
    "string holds XML": (
        block(PORT.replace("Bergen", '<parameter name="day">\n1\n</parameter>')),
        [("ship", {"port": '<parameter name="day">\n1\n</parameter>'})],
    ),
}


@pytest.mark.parametrize(("text", "expected"), SLIPS.values(), ids=SLIPS)
def test_a_slip_loses_no_argument(form, text, expected):
    expected = json.loads(form.spell(json.dumps(expected, ensure_ascii=False)))
    expected = [tuple(call) for call in expected]
    ids = form.encode("Hmm.</think>" + form.spell(markup(text)))
    turn = form.whole(ids)
    assert (parsed_calls(turn), turn["finish_reason"]) == (expected, "tool_calls")
    assert turn["content"] in ("", "Sure.") and turn == form.streamed([token] for token in ids)


MENTIONS = [
    'Calls start with {{invoke name="ship"> as a rule. Nothing to ship.',
    'Calls start with {{invoke name="ship">',
    '{{invoke name="ship"> starts a call.',
    'Calls start with:\n{{tool_calls>\n{{invoke name="ship">\nand so on.',
    'Write {{invoke name="ship">' + PORT + "{{/invoke> to call it.",
    'A value follows {{parameter name="port" string="true"> and ends at {{/parameter>.',
    f"{DSML} is in every tag",
    '<invoke name="ship">\n<parameter name="port">XML</parameter>\n</invoke>',
    "If retries < calls > 0, then <calls> or < invoke it.\n< parameter >",
]


@pytest.mark.parametrize("mention", [*map(markup, MENTIONS)], ids=range(len(MENTIONS)))
def test_a_mention_stays_text(form, mention):
    mention = form.spell(mention)
    for call in ("", form.spell(markup(block(f"{PORT}\n{DAY}")))):
        ids = form.encode(f"{mention}</think>{mention}{call}")
        turn = form.whole(ids)
        assert (turn["reasoning"], turn["content"].rstrip("\n")) == (mention, mention)
        assert (parsed_calls(turn), turn["finish_reason"]) == ((BOTH, "tool_calls") if call else ([], "stop"))
        assert turn == form.streamed([token] for token in ids)


@pytest.mark.parametrize(
    ("text", "content", "expected"),
    [
        ("Try CALL\nNo, not yet.</think>Not now.", "Not now.", []),
        ("Try CALL</think>", "", BOTH),
        ("Try CALL</think>CALL", "", BOTH),
        ("Hmm.</think></think>Sure.CALL\nDone.", "Sure.\n\nDone.", BOTH),
        ("Hmm.</think>Sure.\n\n{{tool_calls>\n{{/tool_calls>", "Sure.", []),
        ("Hmm.</think>The tag </think> ends it.", "The tag </think> ends it.", []),
        ("Hmm.</think>" + block(PORT.replace("port", "quay"), ""), '{"quay": "Bergen"}', []),
    ],
)
def test_calls_and_markers_out_of_place(form, text, content, expected):
    ids = form.encode(form.spell(markup(text.replace("CALL", block(f"{PORT}\n{DAY}")))))
    turn = form.whole(ids)
    assert (turn["content"], parsed_calls(turn)) == (content, expected)
    assert turn == form.streamed([token] for token in ids)


TEXTS = ["Bergen", "北京 😀", "a < b, c > d", 'say "hi"\n\tthen\\stop', "</", " 007 ", "<b>x</b>"]
SEEDS = 60
JUMBLES = 600
TAG = re.compile(f"</?{DSML}[^>]*>")


def random_call(rng):
    if rng.random() < 0.5:
        return "ship", {"port": rng.choice(TEXTS), "day": rng.choice(TEXTS)}
    return "weigh", {"crates": [rng.choice(TEXTS), {"n": 1}], "label": rng.choice(TEXTS), "tare": rng.random()}


def misspell(rng, tag):
    start, end = re.search(f"{DSML} ?([a-z_]+)", tag).span(1)
    index = rng.randrange(start, end)
    return rng.choice(
        [
            tag[:index] + tag[index + 1 :],
            tag[:index] + "x" + tag[index:],
            tag[:start] + tag[start:end].upper() + tag[end:],
            tag.replace(DSML, ""),
            tag.replace(f"{DSML} ", DSML) if f"{DSML} " in tag else tag.replace(DSML, f"{DSML} "),
            tag.replace(DSML, "|DSML|"),
            tag.replace("</", "<"),
            tag.replace('"', "'"),
            tag.removesuffix(">"),
        ]
    )


DAMAGE = {
    "intact": lambda rng, tag: tag,
    "dropped": lambda rng, tag: "",
    "doubled": lambda rng, tag: tag + rng.choice(["", "\n"]) + tag,
    "misspelt": misspell,
    "emptied": lambda rng, tag: rng.choice([re.sub('name="[^"]*"', 'name=""', tag), re.sub("(?<=L｜).*", ">", tag)]),
}


@pytest.mark.parametrize("kind", [*DAMAGE, "mentioned"])
def test_damaged_replies_cut_anywhere(form, kind):
    for seed in range(SEEDS):
        rng = random.Random(f"{kind} {seed}")
        reasoning = rng.choice(["想 🤔", "First.\n\nIf a < b, ship."])
        answer = rng.choice(["", "好的", "One moment.\nThen <b>more</b>."])
        expected = [random_call(rng) for _ in range(rng.randint(1, 2))]
        text = form.spell(calls(*(invoke(name, **arguments) for name, arguments in expected)))
        tag = rng.choice(list(TAG.finditer(text)))
        if kind == "mentioned":
            reasoning += f" Is {tag[0]} right?"
            answer += f" I write {tag[0]} there."
        else:
            text = text[: tag.start()] + DAMAGE[kind](rng, tag[0]) + text[tag.end() :]
        text = f"{reasoning}</think>{answer}{text}"
        ids = form.encode(text)

        turn = form.whole(ids)
        assert (turn["reasoning"], turn["content"], parsed_calls(turn)) == (reasoning, answer, expected), text
        assert turn["finish_reason"] == "tool_calls", text

        for cut, finish_reason in [(len(ids), "stop"), *((rng.randrange(len(ids)), end) for end in ("length", "stop"))]:
            splits = [0, *sorted(rng.sample(range(cut + 1), rng.choice([min(3, cut), cut // 4]))), cut]
            short = form.streamed([ids[start:end] for start, end in itertools.pairwise(splits)], finish_reason)
            assert short == form.whole(ids[:cut], finish_reason), (text, cut)
            # Opening tags, then text or nothing, then the end of the turn: that is also how a mention looks.
            like_a_mention = finish_reason == "stop" and not short["calls"] and short["content"].count(DSML) <= 2
            check_cut(
                short, turn, finish_reason, may_mention=kind == "mentioned" or (kind != "intact" and like_a_mention)
            )


def check_cut(short, full, finish_reason, may_mention):
    """What a cut reply holds is the start of the full one, and a call that it reports as finished is whole."""
    assert may_mention or DSML not in json.dumps(short, ensure_ascii=False), short
    assert full["reasoning"].startswith(short["reasoning"]), short
    # A tag that was cut before its marker cannot be told from text, and is kept.
    assert full["content"].startswith(short["content"]) or short["content"].startswith(full["content"]), short
    finished = short["calls"] if short["finish_reason"] == "tool_calls" else short["calls"][:-1]
    assert finished == full["calls"][: len(finished)], short
    assert finish_reason == "stop" or short["finish_reason"] == "length"


def test_any_jumble_of_tags_gives_valid_json_and_streams_as_it_comes_whole(form):
    parts = [*TAG.findall(calls(invoke("ship", port=""), invoke("weigh", crates=[]))), *map(markup, ["{{>", "{{/>"])]
    parts = [*map(form.spell, parts)]
    parts += ["</parameter>", "</think>", "\n", "\n\n", " ", "<", "x y", '["a', '"]', '{"a": 1}']
    rng = random.Random(0)
    for _ in range(JUMBLES):
        pieces = [rng.choice(parts) + rng.choice(["", "\n"]) for _ in range(rng.randint(1, 10))]
        text = rng.choice(["", "</think>", "</think>"]) + "".join(pieces)
        ids = form.encode(text)
        turn = form.whole(ids)
        assert turn == form.streamed(itertools.batched(ids, 7)), text
        for _, arguments in turn["calls"] if turn["finish_reason"] == "tool_calls" else turn["calls"][:-1]:
            assert isinstance(json.loads(arguments), dict), text


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
def test_a_cut_at_every_byte_of_a_well_formed_reply(form, finish_reason):
    text = "想 🤔</think>好的" + calls(invoke("weigh", label="北京 </", crates=[1]), invoke("ping"))
    ids = form.encode(form.spell(text))
    full = form.whole(ids)
    assert full["calls"] == [("weigh", '{"label": "北京 </", "crates": [1]}'), ("ping", "{}")]
    for cut in range(len(ids)):
        check_cut(form.whole(ids[:cut], finish_reason), full, finish_reason, may_mention=False)


def test_every_protocol_gives_the_mended_call(form):
    ids = form.encode("Hmm.</think>" + form.spell(markup(SLIPS["bare text as JSON"][0])))
    replies = [
        prepare(MESSAGES, {"messages": HI, "max_tokens": 9, "tools": [{"name": "ship"}]}, encoder=form.encoder).reply,
        prepare(
            RESPONSES, {"input": "Hi", "tools": [{"type": "function", "name": "ship"}]}, encoder=form.encoder
        ).reply,
    ]
    for reply in replies:
        reply.feed(0, Result(ids, finish_reason="stop"))
    assert replies[0].body()["content"][-1]["input"] == BOTH[0][1]
    assert json.loads(replies[1].body()["output"][-1]["arguments"]) == BOTH[0][1]


def test_long_arguments_stream_before_their_closing_tag(form):
    body = "\na line of the file" * 1100
    opening = form.spell("</think>" + calls(invoke("ship", port=body))).partition(body)[0]
    reply = form.new_reply(stream=True)

    def call_deltas(text):
        chunks = events(reply.feed(0, Result(form.encode(text))))
        return [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]

    first = call_deltas(opening)[0]
    assert first["id"] and first["function"]["name"] == "ship"
    for half in (body[:10_000], body[10_000:]):
        assert "".join(delta["function"]["arguments"] for delta in call_deltas(half)) == json.dumps(half)[1:-1]


def test_each_release_reads_the_others_tags(form):
    text = calls(invoke("ship", **BOTH[0][1]))
    other = text if form.encoder == "v41" else as_v41(text)
    assert parsed_calls(form.whole(form.encode(f"Hmm.</think>{other}"))) == BOTH
