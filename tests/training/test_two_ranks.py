import json
import socket

import pytest
import torch
import two_ranks
from accelerate.commands.config.config_args import load_config_from_file
from workflow import ROOT, SMALL, flags, largest_difference, python, run

CONFIGS = ROOT / "examples" / "accelerate"
NATIVE = '{"hidden_size": 32, "num_hidden_layers": 2}'
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3, "max_grad_norm": 0}
RUNS = {
    "packed": {},
    "classes": {"task": "classification"},
    "stream": {"task": "classification", "streaming": True},
    "lora": {"tune": "lora"},
    "native": {"model": None, "config": NATIVE},
}


def options(files, name):
    return SGD | {"model": files.llama, "tokenizer": files.llama, "data": files.classes} | RUNS[name]


@pytest.fixture(scope="module")
def launched(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    halves = {"per_device_train_batch_size": 2}
    plan = {
        "runs": [flags(**SMALL | options(files, name) | halves, output_dir=folder / name) for name in RUNS],
        "sharded": [str(files.llama), "native"],
        "results": str(folder / "results.pt"),
    }
    (folder / "plan.json").write_text(json.dumps(plan))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launch = flags(config_file=CONFIGS / "ddp.yaml", main_process_ip="127.0.0.1", main_process_port=port)
    python("-m", "accelerate.commands.launch", *launch, two_ranks.__file__, folder / "plan.json")
    results = torch.load(folder / "results.pt")
    assert results["world_size"] == 2
    return folder, results


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_equal_one_at_the_same_global_batch(files, launched, tmp_path, name):
    run(tmp_path, **options(files, name))
    assert largest_difference(tmp_path, launched[0] / name) < 1e-5
    if not RUNS[name].keys() & {"task", "config"}:  # these keep the keys of the starting model
        assert largest_difference(tmp_path, files.llama) > 1e-4


@pytest.mark.parametrize("kind", ["converted", "native"])
def test_fully_shard_halves_the_weights_and_changes_nothing(files, launched, kind):
    name = str(files.llama) if kind == "converted" else kind
    model, sharded = two_ranks.build(name), launched[1][name]
    health = two_ranks.descend(model, slice(None))
    assert sharded["units"] == model.config.num_hidden_layers
    assert sharded["held"] < 0.6 * model.num_parameters()
    torch.testing.assert_close(sharded["weights"], dict(model.named_parameters()), atol=1e-5, rtol=0)
    assert sharded["health"] == pytest.approx(health, rel=1e-3)


def test_accelerate_reads_the_fsdp2_config():
    config = load_config_from_file(str(CONFIGS / "fsdp2.yaml"))
    assert (config.distributed_type, config.fsdp_config["fsdp_version"]) == ("FSDP", 2)
