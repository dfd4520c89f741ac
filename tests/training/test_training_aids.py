import copy
import math

import pytest
import torch
from tiny import tiny_converted
from transformers import Trainer, TrainerCallback, TrainingArguments
from workflow import QUIET, SMALL, flags, weights

from splat_hf.evaluation.health import splat_modules
from splat_hf.training.arguments import parse_arguments
from splat_hf.training.callbacks import DivergenceError, HealthCallback, is_collapsing
from splat_hf.training.optimizers import AddressWarmup, MuonWithAdam, parameter_groups, splat_optimizer
from splat_hf.training.run import build_trainer


def stock_trainer(folder, address_learning_rate=None, **options):
    torch.manual_seed(0)
    model = tiny_converted("gpt2", window=4, sinks=1, softmax_layers=[1])
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 200, (16, 24))]
    args = TrainingArguments(folder, **QUIET | {"max_steps": 4, "save_strategy": "no"} | options)
    optimizer = splat_optimizer(model, args, address_learning_rate)
    return Trainer(model, args, train_dataset=rows, optimizer_cls_and_kwargs=optimizer)


class Spy(TrainerCallback):
    """Stands where a `report_to` integration does."""

    def __init__(self):
        self.logs, self.rates = [], []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.rates.append({group["role"]: group["lr"] for group in optimizer.param_groups})


def test_addresses_get_their_own_rate_and_no_decay():
    model = tiny_converted("llama", softmax_layers=[1])
    groups = {group["role"]: group for group in parameter_groups(model, 0.1, 0.5, muon=True)}
    address = {id(weight) for _, layer in splat_modules(model) for weight in layer.address_parameters()}
    assert set(map(id, groups["address"]["params"])) == address
    assert (groups["address"]["lr"], groups["address"]["weight_decay"], groups["body"]["weight_decay"]) == (0.5, 0, 0.1)
    assert id(model.get_input_embeddings().weight) in map(id, groups["body"]["params"])
    assert sorted(id(weight) for group in groups.values() for weight in group["params"]) == sorted(
        map(id, model.parameters())
    )


def test_the_warmup_scales_the_scheduled_address_rate_alone(tmp_path):
    trainer, spy = stock_trainer(tmp_path, address_learning_rate=0.01, learning_rate=0.001), Spy()
    trainer.add_callback(AddressWarmup(steps=2, factor=5))
    trainer.add_callback(spy)
    trainer.train()
    assert [rates["address"] for rates in spy.rates] == pytest.approx([0.05, 0.03 * 0.75, 0.01 * 0.5, 0.01 * 0.25])
    assert [rates["body"] for rates in spy.rates] == pytest.approx([0.001, 0.00075, 0.0005, 0.00025])


def test_muon_with_adam_equals_the_two_optimisers_side_by_side():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(6, 4)), torch.nn.Parameter(torch.randn(2, 3, 4))]
    theirs = copy.deepcopy(ours)
    roles = zip(ours, ("matrix", "address"), strict=True)
    optimizers = [
        MuonWithAdam([{"params": [weight], "role": role, "weight_decay": 0.0} for weight, role in roles], lr=0.1),
        torch.optim.Muon(theirs[:1], lr=0.1, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], lr=0.1, weight_decay=0.0),
    ]
    for _ in range(3):
        sum(weight.sin().sum() for weight in ours + theirs).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours, theirs)


def test_health_reaches_reporters_and_leaves_training_unchanged(tmp_path):
    plain = stock_trainer(tmp_path, logging_steps=2)
    plain.train()
    watched, spy = stock_trainer(tmp_path, logging_steps=2), Spy()
    watched.add_callback(spy)
    watched.add_callback(HealthCallback(watched, steps=2))
    watched.train()
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    checks = [logs for logs in spy.logs if "health/effective_rank" in logs]
    assert len(checks) == 3
    for name in ("effective_rank", "anchor_usage", "merged_anchors", "smallest_mass", "splat_share"):
        assert math.isfinite(checks[-1][f"health/{name}"])
    assert sum("loss" in logs for logs in spy.logs) == 2


@pytest.mark.parametrize("moment", ["on_step_begin", "on_optimizer_step"])
def test_a_non_finite_step_stops_before_the_good_checkpoint_is_replaced(tmp_path, moment):
    def poison(self, args, state, control, model, **kwargs):
        if state.global_step == 2:
            model.transformer.ln_f.weight.data[0] = math.nan

    trainer = stock_trainer(tmp_path, save_strategy="steps", save_steps=1, save_total_limit=1)
    trainer.add_callback(type("Poison", (TrainerCallback,), {moment: poison})())
    trainer.add_callback(HealthCallback(trainer))
    with pytest.raises(DivergenceError, match="step 3: " + ("the loss" if moment == "on_step_begin" else "a weight")):
        trainer.train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert all(weight.isfinite().all() for weight in weights(tmp_path / "checkpoint-2").values())


@pytest.mark.parametrize(
    ("ranks", "losses", "expected"),
    [
        ([46, 20, 6, 5], [7, 7, 7, 7], True),
        ([46, 20, 6, 5], [7, 3, 2, 1], False),  # narrowing, but learning
        ([46, 40, 42, 41], [7, 3, 3, 3], False),  # converged
        ([46, 3, 4, 5], [7, 6, 6, 6], False),  # recovering from an early dip
        ([46, 40, 42, 5], [7, 3, 3, 3], False),  # one odd check
    ],
)
def test_collapse_needs_both_a_low_rank_and_a_stalled_loss(ranks, losses, expected):
    history = [{"health/effective_rank": r, "health/probe_loss": x} for r, x in zip(ranks, losses, strict=True)]
    assert is_collapsing(history) == expected


def test_a_classifier_that_has_learned_may_keep_few_directions():
    def history(*losses):
        return [{"health/effective_rank": 5 if i else 46, "health/probe_loss": x} for i, x in enumerate(losses)]

    assert not is_collapsing(history(0.69, 0.3, 0.3, 0.3), few_labels=True)
    assert is_collapsing(history(0.69, 0.3, 0.69, 0.69), few_labels=True)


@pytest.mark.parametrize(("learning_rate", "collapses"), [(3e-3, False), (1.0, True)])
def test_the_warning_fires_on_a_real_collapse_only(files, tmp_path, caplog, learning_rate, collapses):
    options = {"config": '{"hidden_size": 64, "num_hidden_layers": 2}', "tokenizer": files.llama, "data": files.text}
    options |= {"learning_rate": learning_rate, "max_steps": 40, "health_steps": 5, "save_strategy": "no"}
    trainer = build_trainer(*parse_arguments(flags(**SMALL | options, output_dir=tmp_path))[:2])
    trainer.train()
    assert ("This run is collapsing" in caplog.text) == collapses
    assert any(entry.get("health/collapsing") for entry in trainer.state.log_history) == collapses
