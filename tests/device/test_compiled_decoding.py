"""With a static cache, `generate` runs each decoding step as one compiled graph."""

import pytest
import torch
import transformers

from tests.support import models
from tests.support.compare import assert_same
from tests.support.kernels import ARE_BUILT
from tests.support.models import Layout


def prompts():
    return {**models.tokens(3, 6, side="left"), "max_new_tokens": 5, "min_new_tokens": 5}


def generated_under_compile(name, layout):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    config.to_dict = lambda: {"backend": backend, "fullgraph": True}
    model = models.sharded(name, layout, fused=True, num_hidden_layers=2).eval()
    tokens = model.generate(**prompts(), cache_implementation="static", compile_config=config)
    return tokens, graphs, len(runs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("LlamaForCausalLM", Layout(2, 1)),
        pytest.param("LlamaForCausalLM", Layout(1, 1), marks=pytest.mark.slow),
        pytest.param("GPT2LMHeadModel", Layout(2, 1), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_graph_holds_the_kernels_and_the_all_reduces_of_every_step(ranks, name, layout):
    expected = models.plain(name, num_hidden_layers=2).eval().generate(**prompts())
    for tokens, graphs, runs in ranks.run(layout.size, generated_under_compile, name, layout):
        assert_same([tokens], expected)
        assert len(graphs) == 1 and runs == 4
        assert any("oslo" in target for target in graphs[0]) == ARE_BUILT
        assert sum("all_reduce" in target for target in graphs[0]) == (5 if layout.tensor > 1 else 0)
