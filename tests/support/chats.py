"""Real chat templates, as TRL ships them, a tokenizer that has all their markers, and conversations."""

import copy
import functools
import importlib.util
import itertools
import re
from pathlib import Path

import transformers

from oslo.training import DatasetForTraining

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_MARKER = re.compile(r"<[|\uff5c][^<>\s'\"{}]+>|<[\w]+\|>|</?(?:think|tool_call|assistant|\w+_of_\w+)>|\[/?INST\]")
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
_FUNCTION = {"name": "weather", "description": "Looks it up.", "parameters": _PARAMETERS | {"required": ["city"]}}
TOOLS = [{"type": "function", "function": _FUNCTION}]


def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def _tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(sorted({marker for name in TEMPLATES for marker in _MARKER.findall(template(name))}))
    return tokenizer


def tokenizer_with(name):
    """With the template of that name, or with that text as its template. All share one vocabulary."""
    tokenizer = object.__new__(type(_tokenizer()))
    vars(tokenizer).update(copy.copy(vars(_tokenizer())))
    tokenizer.chat_template = template(name) if name in TEMPLATES else name
    return tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(content, arguments=None, **more):
    function = {"name": "weather", "arguments": {"city": "Tromsø"} if arguments is None else arguments}
    return assistant(content, tool_calls=[{"id": "call12345", "type": "function", "function": function}], **more)


def result(content):
    return {"role": "tool", "content": content, "name": "weather", "tool_call_id": "call12345"}


def tokens_of(record, tokenizer, **options):
    """The ids, and for each whether it is trained."""
    item = DatasetForTraining([record], tokenizer, **options)[0]
    return item["input_ids"].tolist(), (item["labels"] != -100).tolist()


def marked(ids, mask, tokenizer):
    """The text, with the trained parts in ⟦ ⟧."""
    pieces = []
    for is_trained, run in itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1])):
        text = tokenizer.decode([token for token, _ in run])
        pieces.append(f"⟦{text}⟧" if is_trained else text)
    return "".join(pieces)


def shown(record, tokenizer, **options):
    return marked(*tokens_of(record, tokenizer, **options), tokenizer)


def trained(record, tokenizer, **options):
    """The texts of the trained spans."""
    return re.findall("⟦(.*?)⟧", shown(record, tokenizer, **options), re.DOTALL)
