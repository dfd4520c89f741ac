"""Run by `accelerate launch` on two CPU ranks: DDP through `splat-hf train`, then `fully_shard`."""

import json
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from splat_hf import SplatConfig, SplatForCausalLM
from splat_hf.evaluation.health import measure_health
from splat_hf.training.optimizers import parameter_groups
from splat_hf.training.run import train


def build(name):
    torch.manual_seed(0)
    if name == "native":
        return SplatForCausalLM(SplatConfig(vocab_size=259, hidden_size=32, num_hidden_layers=2))
    return AutoModelForCausalLM.from_pretrained(name)


def descend(model, rows):
    """Two SGD steps on these rows of a fixed batch of four. Returns the health afterwards."""
    tokens = torch.randint(3, 200, (4, 24), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.SGD(parameter_groups(model, 0.0), lr=0.05)
    for _ in range(2):
        model.train()(input_ids=tokens[rows], labels=tokens[rows], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return measure_health(model, {"input_ids": tokens}).summary()


if __name__ == "__main__":
    plan = json.loads(Path(sys.argv[1]).read_text())
    for argv in plan["runs"]:
        train(argv)
    rank, results = distributed.get_rank(), {"world_size": distributed.get_world_size()}
    mesh = init_device_mesh("cpu", (results["world_size"],))
    for name in plan["sharded"]:
        model = build(name)
        # The same units as TRANSFORMER_BASED_WRAP in examples/accelerate/fsdp2.yaml.
        units = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for module in [*units, model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        health = descend(model, slice(2 * rank, 2 * rank + 2))
        results[name] = {
            "units": len(units),
            "health": health,
            "held": sum(weight.to_local().numel() for weight in model.parameters()),
            "weights": {key: weight.full_tensor() for key, weight in model.named_parameters()},
        }
    if rank == 0:
        torch.save(results, plan["results"])
    distributed.barrier()
    distributed.destroy_process_group()
