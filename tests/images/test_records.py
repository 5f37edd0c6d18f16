"""Chats with images, against the processors' own `apply_chat_template`, and `oslo train` on them."""

import base64
import copy
import json
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from oslo.training import DatasetWithImages, TrainConfig
from oslo.training.data.loader import pad
from oslo.training.data.token_cache import RecordFiles
from oslo.training.vision import build_processor
from tests.images.support import write_checkpoint
from tests.support import chats
from tests.support.commands import printed_by
from tests.support.compare import assert_same, error_from
from tests.support.training import refusal_of

_TOKENS = {
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")},
    "llava": {"image_token": "<image>"},
    "qwen3_vl": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
}
_MARKERS = ["<start_of_turn>", "<end_of_turn>", "<|vision_start|>", "<|vision_end|>", "[INST]", "[/INST]"]
ANSWERS = ["A fjord.", "Two ships.", "Snow."]


def processor_for(model_type, source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, extra_special_tokens=_TOKENS[model_type])
    tokenizer.add_tokens(_MARKERS, special_tokens=True)
    size = {"height": 8, "width": 8}
    if model_type == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=size)
        return transformers.Gemma3Processor(images, tokenizer, chats.template("gemma3"), image_seq_length=4)
    if model_type == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=size)
        template = chats.template("llava_next")
        return transformers.LlavaProcessor(images, tokenizer, 4, "default", template, num_additional_image_tokens=1)
    if model_type == "gemma4":
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=1, max_soft_tokens=70)
        with mock.patch.object(transformers.Gemma4Processor, "check_argument_for_proper_class"):
            sound = transformers.Gemma4AudioFeatureExtractor()
            return transformers.Gemma4Processor(sound, images, tokenizer, None, chats.template("llava_next"))
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    # Without the one for video, which needs torchvision.
    with mock.patch.object(transformers.Qwen3VLProcessor, "check_argument_for_proper_class"):
        return transformers.Qwen3VLProcessor(images, tokenizer, None, chats.template("qwen3_vl"))


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for index, shape in enumerate([(16, 8), (24, 24), (8, 32)]):
        values = np.random.RandomState(index).randint(256, size=(*shape, 3), dtype=np.uint8)
        Image.fromarray(values).save(folder / f"{index}.png")
    return folder


def conversations(folder):
    """With one image, none, and three over two turns."""

    def turn(role, *parts):
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "path": f"{folder}/{part}.png"}
            for part in parts
        ]
        return {"role": role, "content": content}

    return [
        [turn("user", 0, "What is it?"), turn("assistant", ANSWERS[0])],
        [turn("user", "And in winter?"), turn("assistant", ANSWERS[2])],
        [
            *(turn("user", "Compare", 1, "with", 2), turn("assistant", ANSWERS[1])),
            *(turn("user", 0, "Now?"), turn("assistant", ANSWERS[0])),
        ],
    ]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("model_type", _TOKENS)
def test_items_are_what_the_processor_gives_with_labels_on_the_answers(chatty, pictures, model_type):
    processor = processor_for(model_type, chatty)
    all_messages = conversations(pictures)
    dataset = DatasetWithImages([{"messages": messages} for messages in all_messages], processor)
    for item, messages in zip(dataset, all_messages, strict=True):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        expected = dict(processor.apply_chat_template(copy.deepcopy(messages), **options))
        found = pad([item])
        labels = found.pop("labels")[0]
        torch.testing.assert_close(found, expected, check_dtype=False)
        trained = processor.tokenizer.decode(labels[labels != -100], skip_special_tokens=True)
        answers = [message["content"][0]["text"] for message in messages[1::2]]
        assert "".join(trained.split()).replace("</s>", "") == "".join("".join(answers).split())


def test_a_processor_loads_without_its_part_for_video_and_takes_only_its_own_settings(chatty, tmp_path):
    processor = processor_for("gemma4", chatty)
    for part in (processor.image_processor, processor.tokenizer, transformers.Gemma4Config()):
        part.save_pretrained(tmp_path)
    (tmp_path / "processor_config.json").write_text(processor.to_json_string())

    def build(**settings):
        return build_processor(TrainConfig(model=str(tmp_path), processor_args=settings), processor.tokenizer)

    assert build(max_soft_tokens=140).image_processor.max_soft_tokens == 140
    assert "'max_tokens', which is no setting of a Gemma4Processor" in error_from(build, max_tokens=140)


@pytest.mark.parametrize("writes_it", ["in a last turn", "never"])
def test_a_chat_whose_template_strips_reasoning_gives_each_turn_the_images_before_it(chatty, pictures, writes_it):
    processor = processor_for("qwen3_vl", chatty)
    if writes_it == "in a last turn":
        processor.chat_template = chats.template("qwen3_5_think")
    else:
        processor.chat_template += "{{ '<think>\\n' if add_generation_prompt }}"
    messages = conversations(pictures)[2]
    messages[1::2] = [message | {"reasoning_content": "Look."} for message in messages[1::2]]
    dataset = DatasetWithImages([{"messages": messages}], processor)
    for item, end in zip(dataset, (1, 3), strict=True):
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": True}
        prompt = processor.apply_chat_template(copy.deepcopy(messages[:end]), **options)
        is_trained = item["labels"] != -100
        assert torch.equal(item["input_ids"][~is_trained], prompt["input_ids"][0])
        assert torch.equal(item["pixel_values"], prompt["pixel_values"])
        assert processor.tokenizer.decode(item["input_ids"][is_trained]).startswith("Look.\n</think>")


def test_each_common_form_gives_the_same_item(chatty, pictures):
    content = (pictures / "0.png").read_bytes()
    answer, question = {"role": "assistant", "content": "A fjord."}, {"type": "text", "text": "What is it?"}
    data_url = {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"}
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "A fjord."}]

    def asking(content):
        return [{"role": "user", "content": content}, answer]

    in_file = [
        {"messages": asking([{"type": "image", "image": "0.png"}, question])},
        {"messages": asking([{"type": "image_url", "image_url": data_url}, question])},
        {"messages": asking([{"type": "image"}, question]), "images": ["0.png"]},
        {"conversations": turns, "image": "0.png"},
        {"messages": asking("What is it?"), "images": [(pictures / "0.png").as_uri()]},
    ]
    records = [*RecordFiles([str(write(pictures / "forms.jsonl", in_file))])]
    for image in (Image.open(pictures / "0.png"), {"bytes": content, "path": None}):
        records.append({"prompt": asking("What is it?")[:1], "completion": [answer], "images": [image]})
    dataset = DatasetWithImages(records, processor_for("qwen3_vl", chatty))
    assert len(dataset) == 7 and "pixel_values" in dataset[0]
    assert_same(list(dataset), dataset[0], 0)


def test_a_limit_never_cuts_through_an_image_and_pixels_count_in_the_fingerprint(chatty, pictures, tmp_path):
    processor = processor_for("qwen3_vl", chatty)
    dataset = DatasetWithImages([{"messages": conversations(pictures)[2]}], processor)
    last_image_token = int(dataset[0]["mm_token_type_ids"].nonzero().max())
    item = dataset.within(last_image_token)[0]
    assert len(item["image_grid_thw"]) == 2 and item["mm_token_type_ids"].sum() == len(item["pixel_values"]) / 4

    fingerprints = set()
    for colour in ("red", "blue"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / "0.png")
        fingerprints.add(DatasetWithImages([{"messages": conversations(tmp_path)[0]}], processor).fingerprint)
    assert len(fingerprints) == 2


def test_a_bad_record_names_its_file_and_line(chatty, pictures, tmp_path):
    processor = processor_for("gemma3", chatty)
    (tmp_path / "cut.png").write_bytes((pictures / "1.png").read_bytes()[:500])
    (tmp_path / "text.png").write_text("no picture")
    plain = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
    for record, cause in [
        (plain | {"image": "gone.png"}, f"its image {tmp_path / 'gone.png'} does not exist"),
        (plain | {"image": "cut.png"}, "cut.png cannot be read"),
        (plain | {"image": "text.png"}, "text.png cannot be read"),
        (plain | {"image": "https://example.invalid/a.png"}, "oslo fetches none"),
        (plain | {"image": 3}, "must be a path"),
        (plain | {"videos": ["a.mp4"]}, "it has 'videos'"),
        ({"text": "A fjord.", "image": "cut.png"}, "only a record with messages"),
        ({"text": "A <image_soft_token>"}, "no image behind it"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "places for 1 images, but it lists 0"),
        ({"messages": [{"role": "assistant", "content": [{"type": "image", "path": "a"}]}]}, "of the assistant"),
    ]:
        path = write(tmp_path / "data.jsonl", [plain, record])
        error = error_from(DatasetWithImages, RecordFiles([str(path)]), processor)
        assert f"{path}, line 2: " in error and cause in error, error


def command_for(model_type, chatty, pictures, folder):
    processor = processor_for(model_type, chatty)
    tokenizer = processor.tokenizer
    image = tokenizer.convert_tokens_to_ids(_TOKENS[model_type]["image_token"])
    write_checkpoint(model_type, folder / "model", vocab_size=len(tokenizer), image=image)
    if model_type == "qwen3_vl":  # as its publisher stores it
        for part in (processor.image_processor, tokenizer):
            part.save_pretrained(folder / "model")
        (folder / "model/chat_template.jinja").write_text(processor.chat_template)
    else:
        processor.save_pretrained(folder / "model")
    data = write(folder / "data.jsonl", [{"messages": messages} for messages in conversations(pictures)])
    arguments = ["train", "--model", folder / "model", "--data", data, "--output-dir", folder / "out"]
    return [*arguments, "--max-steps", 2, "--trainset-rate", 0, "--report-to", "csv", "--max-seq-len", 200], processor


def load(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder)


def test_oslo_train_takes_plain_transformers_steps_and_leaves_a_frozen_tower(ranks, chatty, pictures, tmp_path):
    command, processor = command_for("gemma3", chatty, pictures, tmp_path)
    flags = ["--pp", 2, "--batch-size", 2, "--freeze-tower", "--optimizer", "sgd", "--learning-rate", 0.1]
    ranks.run(4, printed_by, [*command, *flags, "--lr-scheduler-type", "constant", "--max-grad-norm", 0])

    model = load(tmp_path / "model").train()
    model.model.vision_tower.requires_grad_(False)
    batch = pad(list(DatasetWithImages([{"messages": one} for one in conversations(pictures)], processor)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same([load(tmp_path / "out").state_dict()], model.state_dict())
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").chat_template == processor.chat_template
    assert "Images do not work with packing" in refusal_of([*command, "--packing"])
    assert "<image_soft_token>" in printed_by([*command, "--preview", 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "parts"), [("llava", ("vision_tower", "projector")), ("qwen3_vl", ("visual.blocks", "merger"))]
)
def test_qlora_with_images_trains_the_tower_too_and_merges(ranks, chatty, pictures, tmp_path, model_type, parts):
    command, processor = command_for(model_type, chatty, pictures, tmp_path)
    flags = ["--tp", 2, "--pp", 2, "--quantization", "nf4", "--learning-rate", 1e-3]
    ranks.run(4, printed_by, [*command, *flags, "--eval-data", tmp_path / "data.jsonl"])
    losses = [float(line.split(",")[1]) for line in (tmp_path / "out/logs/eval_loss.csv").read_text().split()[1:]]
    assert losses[-1] < losses[0]

    ranks.run(1, printed_by, ["merge", tmp_path / "out", tmp_path / "merged"])
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "model"), tmp_path / "out")
    trained = [name for name, value in adapted.named_parameters() if "lora_B" in name and value.any()]
    assert all(any(part in name for name in trained) for part in (*parts, "language_model"))
    batch = pad([DatasetWithImages([{"messages": conversations(pictures)[2]}], processor)[0]])
    assert_same([load(tmp_path / "merged")(**batch).logits], adapted(**batch).logits)
