"""A whole conversion on fake CUDA tensors that keep their values."""

import copy

from tiny import tiny_host, tiny_tokenizer, tokens

from splat_hf import convert
from splat_hf.lab.simulation.device import SimulatedGpu


def test_a_whole_conversion_runs_and_comes_as_close_to_its_teacher_as_the_cpus(files):
    teacher, ids = tiny_host(head_dim=64, num_hidden_layers=2).bfloat16(), tokens(2, 64)
    options = {"window": 4, "slots": 6, "block_size": 4, "num_anchors": 4, "length": 64, "tokens": 512}
    options |= {"data": files.text, "tokenizer": tiny_tokenizer()}
    on_cpu = convert(teacher, **options)
    with SimulatedGpu() as gpu:
        model = convert(copy.deepcopy(teacher).cuda(), **options)
        assert all(x.is_cuda for x in model.state_dict().values())
    assert (
        gpu.launches["_flash_attention_forward"]
        and len({share for layer in model.config.slot_shares for share in layer}) > 1
    )
    errors = [(each(ids).logits - teacher(ids).logits).float().norm() for each in (model, on_cpu)]
    assert errors[0] < 1.1 * errors[1]
