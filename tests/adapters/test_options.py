"""On a parallel model, each of peft's methods and options gives stock peft's answer, or is refused."""

import copy
import dataclasses
import json

import peft
import pytest
import torch
from peft.tuners.lora import config as lora_configs

import oslo
from oslo.adapters.refusals import METHODS, NARROWER_OPTIONS, SHARED_OPTIONS, Support
from tests.support import models
from tests.support.compare import assert_same, error_from
from tests.support.models import Layout

LLAMA = "LlamaForCausalLM"
REPLICAS, STAGES, CONTEXT = Layout(1, 1, 2), Layout(1, 2), Layout(1, 1, context=2)
INVOCATION = 7
slow = pytest.mark.slow


def lora(**options):
    defaults = {"r": 2, "target_modules": ["q_proj", "o_proj", "down_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**{"task_type": "CAUSAL_LM", **defaults, **options})


def build(layout, **options):
    sizes = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 64, "num_key_value_heads": 6}
    model = models.plain(LLAMA, attention_bias=True, tie_word_embeddings=True, **sizes)
    return model if layout is None else oslo.parallelize(model, micro_batch_size=3, **layout.arguments, **options)


def batch(seed):
    found = models.labelled(LLAMA, seed=seed, side="right")
    found["input_ids"][:, 1] = INVOCATION
    return found


@torch.no_grad()
def logits(model):
    inputs = batch(5)
    return model.eval()(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits


def trained(model):
    """The logits before two steps, and after them. A saved prompt cannot be trained on."""
    before = logits(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for seed in range(2 if parameters else 0):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        if getattr(model, "mpu", None):
            oslo.forward_backward(model.train(), **batch(seed))
            model.clip_grad_norm_(0.5)
        else:
            model.train()(**batch(seed)).loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return [before, logits(model)]


def loaded_and_fresh(config, layout, folder, **options):
    model = oslo.load_peft_model(build(layout, **options), folder / "stock", is_trainable=not config.is_prompt_learning)
    loaded = trained(model)
    model.save_pretrained(folder / "loaded")
    model = oslo.get_peft_model(build(layout, seed=0, **options), config)
    _, fresh = trained(model)
    model.save_pretrained(folder / "fresh")
    return loaded, fresh


def check(ranks, folder, config, layout, **options):
    """An adapter from stock peft loads and trains alike. Stock peft loads that one back, and a new one."""
    torch.manual_seed(0)
    stock = peft.get_peft_model(build(None), copy.deepcopy(config))
    trained(stock)
    stock.save_pretrained(folder / "stock")
    results = ranks.run(layout.size, loaded_and_fresh, config, layout, folder, **options)

    def in_stock_peft(name):
        return peft.PeftModel.from_pretrained(build(None), folder / name, is_trainable=not config.is_prompt_learning)

    expected = trained(in_stock_peft("stock"))
    assert_same(results, (expected, logits(in_stock_peft("fresh"))))
    assert_same([logits(in_stock_peft("loaded"))], expected[1])


_BLOCK_DIAGONAL = lora_configs.BdLoraConfig(["o_proj", "down_proj"], ["q_proj"], nblocks=2)
_OPTIONS = {
    "all biases": lora(bias="all"),
    "LoRA's biases": lora(bias="lora_only", lora_bias=True, target_modules=["q_proj", "o_proj"]),
    "aLoRA": lora(alora_invocation_tokens=[INVOCATION]),
    "DoRA": lora(use_dora=True),
    "KaSA": lora(kasa_config=lora_configs.KasaConfig()),
    "BD-LoRA": lora(use_bdlora=_BLOCK_DIAGONAL),
    "tokens": lora(trainable_token_indices=[3, INVOCATION]),
    "tied copies": lora(ensure_weight_tying=True, modules_to_save=["embed_tokens"]),
    "replicated blocks": lora(layer_replication=[[0, 2], [1, 2]]),
    "a prompt and a norm": peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, modules_to_save=["model.norm"]
    ),
    **{start: lora(init_lora_weights=start) for start in ("pissa", "olora", "orthogonal", "mica", "nora")},
}
_UNDER_FSDP = [name for name in _OPTIONS if name not in ("all biases", "pissa", "replicated blocks")]
_ON_STAGES = ["all biases", "LoRA's biases", "DoRA", "KaSA", "BD-LoRA", "a prompt and a norm"]


@pytest.mark.parametrize(
    ("option", "layout", "fsdp"),
    [
        ("all biases", REPLICAS, True),
        ("pissa", REPLICAS, True),
        *(pytest.param(name, REPLICAS, True, marks=slow) for name in _UNDER_FSDP),
        *(pytest.param(name, layout, False, marks=slow) for name in _ON_STAGES for layout in (STAGES, CONTEXT)),
        pytest.param("all biases", Layout(2, 1, 2), True, marks=slow),
        pytest.param("replicated blocks", REPLICAS, False, marks=slow),
    ],
    ids=str,
)
def test_an_option_gives_stock_pefts_answer(ranks, tmp_path, option, layout, fsdp):
    check(ranks, tmp_path, _OPTIONS[option], layout, fsdp=fsdp)


def config_of(kind):
    """Small enough for the model."""
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    sizes = {"num_virtual_tokens": 2, "encoder_hidden_size": 8, "adapter_len": 2, "adapter_layers": 1}
    sizes |= {"total_step": 10, "n_frequency": 20, "vector_length": 8, "token_indices": [3, INVOCATION]}
    sizes |= {"oft_block_size": 4, "block_size": 4, "group_size": 4, "feedforward_modules": []}
    options = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "o_proj"], **sizes}
    own = {"LN_TUNING": ["input_layernorm"], "TRAINABLE_TOKENS": None, "ADAPTION_PROMPT": None}
    options["target_modules"] = own.get(kind, options["target_modules"])
    if kind in ("MISS", "PSOFT"):
        options["r"] = 4
    return cls(**{field.name: options[field.name] for field in dataclasses.fields(cls) if field.name in options})


@slow
@pytest.mark.parametrize("kind", METHODS)
def test_a_listed_method_does(ranks, tmp_path, kind):
    check(ranks, tmp_path, config_of(kind), REPLICAS, fsdp=METHODS[kind].support is not Support.REPLICAS_WITHOUT_FSDP)


REFUSED_OPTIONS = {
    "megatron_config": {"tensor_model_parallel_size": 2},
    "megatron_core": "another.core",
    "velora_config": lora_configs.VeloraConfig(num_groups=4),
    "monteclora_config": lora_configs.MontecloraConfig(),
    "arrow_config": lora_configs.ArrowConfig(),
    "save_indices": True,
    "save_only_topk_weights": True,
}


@pytest.mark.parametrize("kind", METHODS)
def test_every_option_of_this_peft_is_listed_or_known_to_be_refused(kind):
    fields = {field.name for field in dataclasses.fields(peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind])}
    assert fields - {*SHARED_OPTIONS.split(), *REFUSED_OPTIONS} == {*METHODS[kind].options.split()}


@dataclasses.dataclass
class LaterConfig(peft.LoraConfig):
    use_new_trick: bool = False


def refusals():
    def error(config, layout=REPLICAS, **options):
        return error_from(oslo.get_peft_model, build(layout, **options), config)

    of_lora = {name: value for name, value in REFUSED_OPTIONS.items() if hasattr(lora(), name)}
    errors = [(name, error(lora(**{name: value}))) for name, value in of_lora.items()]
    for name in NARROWER_OPTIONS.keys() - {"coft"}:
        (config,) = (config for config in _OPTIONS.values() if getattr(config, name, None))
        errors += [(name, error(config, layout)) for layout in (STAGES, CONTEXT)]
    errors += [
        ("use_new_trick", error(LaterConfig(use_new_trick=True))),
        ("no error", error(LaterConfig())),
        ("init_lora_weights='new'", error(lora(init_lora_weights="new"))),
        ("VERA adapters", error(peft.VeraConfig())),
        ("a buffer", error(dataclasses.replace(config_of("GLORA"), config_C="none"))),
        ("mlp_tile_size", error(_OPTIONS["aLoRA"], mlp_tile_size=4)),
        ("without fsdp=True", error(_OPTIONS["replicated blocks"], fsdp=True)),
        ("without fsdp=True", error(config_of("OSF"), fsdp=True)),
    ]
    return [(words, error) for words, error in errors if words not in error]


def test_anything_else_is_refused_by_name_on_every_rank(ranks):
    assert ranks.run(2, refusals) == [[], []]


def load_error(folder):
    return error_from(oslo.load_peft_model, build(STAGES), folder)


def test_a_saved_option_that_this_peft_would_drop_is_refused(ranks, tmp_path):
    peft.get_peft_model(build(None), lora()).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_new_trick": True, "use_other_trick": False}))
    assert all("sets use_new_trick, which" in error for error in ranks.run(2, load_error, tmp_path))
