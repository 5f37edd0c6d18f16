"""What the server's checks cost, against a decoded token of a small model, where they weigh the most.

Each figure is all of the server's own work on a request or a token, of which the checks are a part. The trial of a
schema is paid once, by the first request that has it.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import oslo
from oslo.inference.request import Output
from oslo.serving import DeployConfig, grammar, inputs, protocol
from oslo.serving.served import Served

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": f"tool{at}", "parameters": PLACE}} for at in range(8)]
MESSAGES = [{"role": role, "content": "Is it cold in the north? " * 8} for role in ("user", "assistant") * 5][:-1]
TEXT = "It may well snow tonight, so I will look it up. " * 10
CALL = '<tool_call>\n{"name": "tool0", "arguments": {"city": "Bergen"}}\n</tool_call>'
# Its tokenizer's own template writes no tools.
TEMPLATE = (
    "{{ tools | tojson }}{% for message in messages %}{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)


def seconds_of(work: Callable[[], Any], rounds: int) -> float:
    """The median, after a run that warms up."""
    times = []
    for _ in range(rounds + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def token_seconds(name: str, count: int, rounds: int) -> float:
    model = oslo.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval().fuse()
    prompt = torch.tensor([[5]])
    options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": count, "max_new_tokens": count}
    return seconds_of(lambda: model.generate(prompt, **options), rounds) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    served = Served(DeployConfig(model=options.model))
    served.tokenizer.chat_template = TEMPLATE
    special = next(iter(served.special_tokens.values()))
    body = json.dumps({"messages": MESSAGES, "tools": TOOLS, "stop": ["\n\n\n", special]}).encode()
    tokens = served.tokenizer.encode(TEXT + CALL, add_special_tokens=False)
    asked = protocol.ChatRequest.parse(body)
    answers = [inputs.chat(served, asked).choices[0][1] for _ in range(options.rounds + 1)]

    def read_answer() -> None:
        answer = answers.pop()
        deltas = [answer.add(Output(0, token)) for token in tokens]
        assert any(delta.tool_calls for delta in deltas)

    token = token_seconds(options.model, len(tokens), options.rounds)
    parsing = seconds_of(lambda: protocol.ChatRequest.parse(body), options.rounds)
    reading = seconds_of(read_answer, options.rounds)
    trial = seconds_of(lambda: grammar.try_in_sandbox(grammar.json_grammar(PLACE), "schema"), options.rounds)
    print(f"A decoded token: {token * 1e3:.2f} ms, in an answer of {len(tokens)}")
    for name, seconds in (("Reading and checking the body", parsing), ("Text, stop strings and calls", reading)):
        print(f"{name}: {seconds / len(tokens) * 1e6:.1f} us a token, {seconds / len(tokens) / token:.2%}")
    print(f"The trial of a new schema: {trial * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
