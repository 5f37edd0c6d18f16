"""The published SmolVLM, downloaded on first use, on pictures that are drawn here."""

import itertools
import json

import peft
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import oslo
from tests.support.commands import printed_by
from tests.support.compare import assert_same, backward
from tests.support.models import Layout

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile for a picture, of half the usual side, and so of 16 tokens.
SMALL = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
OWNERS = {"red": "Anna", "blue": "Boris", "green": "Clara"}  # of the balls of each colour, which no model can know
QUESTION = "Whose ball is this?"
ANSWERS = {colour: f"{colour}: {owner}" for colour, owner in OWNERS.items()}


def ball(colour, place):
    picture = Image.new("RGB", (96, 96), "white")
    ImageDraw.Draw(picture).ellipse((place, 40 - place, place + 50, 90 - place), colour)
    return picture


def asking(processor, rows, side):
    """Each row is a question and its pictures."""
    texts = []
    for question, pictures in rows:
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
        texts.append(processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True))
    pictures = [pictures for _, pictures in rows]
    return dict(processor(text=texts, images=pictures, padding=True, padding_side=side, return_tensors="pt"))


def answers(model, processor, rows):
    prompts = asking(processor, rows, "left")
    tokens = model.eval().generate(**prompts, max_new_tokens=5, do_sample=False)
    return [text.strip() for text in processor.decode(tokens[:, prompts["input_ids"].shape[1] :], True)]


def score(layout):
    processor = transformers.AutoProcessor.from_pretrained(NAME, **SMALL)
    rows = [
        ("What colour is the circle?", [ball("red", 10)]),
        ("What is the capital of France?", []),
        ("What colour is the second circle?", [ball("green", 30), ball("blue", 20)]),
    ]
    batch = asking(processor, rows, "right")
    is_text = batch["attention_mask"].bool() & (batch["input_ids"] != processor.image_token_id)
    batch["labels"] = batch["input_ids"].masked_fill(~is_text, -100)
    if layout:
        load = oslo.AutoModelForImageTextToText.from_pretrained_with_parallel
        model = load(NAME, dtype=torch.float32, micro_batch_size=1, **layout.arguments).fuse()
    else:
        model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    model.model.vision_model.requires_grad_(False)
    return backward(model.train(), batch), answers(model, processor, rows)


def test_the_loss_and_the_greedy_answers_match_at_2x2(ranks):
    loss, texts = score(None)
    assert "red" in texts[0].lower()
    losses, found = zip(*ranks.run(4, score, Layout(2, 2)), strict=True)
    assert_same(losses, loss)
    assert all(one == texts for one in found)


def test_oslo_train_teaches_it_whose_ball_has_which_colour(ranks, tmp_path):
    with (tmp_path / "balls.jsonl").open("w") as file:
        for place, (colour, answer) in itertools.product(range(0, 40, 5), ANSWERS.items()):
            ball(colour, place).save(tmp_path / f"{colour}{place}.png")
            messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages, "image": f"{colour}{place}.png"}), file=file)
    command = ["train", "--model", NAME, "--data", tmp_path / "balls.jsonl", "--output-dir", tmp_path / "out"]
    command += ["--processor-args", json.dumps(SMALL), "--peft-type", "lora", "--freeze-tower", "--pp", 2]
    command += ["--max-steps", 16, "--batch-size", 3, "--no-shuffle", "--learning-rate", 1e-3, "--trainset-rate", 0]
    ranks.run(2, printed_by, [*command, "--precision", "fp32", "--report-to", "csv"])

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert not processor.image_processor.do_image_splitting
    unseen = [(QUESTION, [ball(colour, 22)]) for colour in OWNERS]
    base = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    before = answers(base, processor, unseen)
    after = answers(peft.PeftModel.from_pretrained(base, tmp_path / "out"), processor, unseen)
    assert not any(owner in text for owner in OWNERS.values() for text in before)
    assert after == list(ANSWERS.values())
