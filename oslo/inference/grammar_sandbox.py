"""A script that tries the grammar on its standard input, under caps, and prints what is wrong with it.

llguidance compiles by recursion in native code, so a schema can end the process that compiles it. That must be this
one. It starts for each new grammar, and so imports nothing of oslo's.
"""

import random
import resource
import signal
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MOST_SECONDS = 1.0  # of CPU time
MOST_BYTES = 2**30
_STACK_BYTES = 2**22  # half of what a worker has
_STEPS = 64  # bytes of an answer. The limits on parsing show only once there is something to parse.
_ITEMS_IN_ROW = 5000  # the parser needs four for each optional property


def new_matcher(tokenizer: "LLTokenizer", grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_ITEMS_IN_ROW, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def _try(tokenizer: "LLTokenizer", grammar: str, faults: list[str]) -> None:
    matcher = new_matcher(tokenizer, grammar)
    warnings = matcher.get_grammar_warnings()  # about something that would not be enforced
    draw = random.Random(0)
    for _ in range(_STEPS):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if matcher.is_stopped():
            break
        matcher.consume_token(draw.choice(allowed))
    faults += [matcher.get_error(), *warnings]


def main() -> None:
    from llguidance import LLTokenizer

    grammar = sys.stdin.buffer.read().decode()
    tokenizer = LLTokenizer("byte")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such cap, and there may be a lower one already
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    threading.stack_size(_STACK_BYTES)
    faults: list[str] = []
    thread = threading.Thread(target=_try, args=(tokenizer, grammar, faults))
    thread.start()
    thread.join()
    if not faults:  # the thread has raised
        sys.exit(1)
    sys.stdout.buffer.write("\n".join(faults).encode())


if __name__ == "__main__":
    main()
