"""The native trunk and its heads: configuration, forward passes and training."""

import math

import pytest
import torch
from native_models import DECODERS, DELTAFORMER, KINDS, SOFTMAX, SPLAT, ids, native, native_config
from peft import LoraConfig, get_peft_model
from tiny import tiny_host
from torch.nn.functional import cross_entropy, normalize, silu
from torch.testing import assert_close
from transformers import AutoModel, DataCollatorWithFlattening, DynamicCache, Trainer, TrainingArguments

import splat_hf
from splat_hf import SplatConfig, SplatForCausalLM, SplatModel

every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_default_model_builds_from_auto_and_starts_near_the_uniform_loss(is_causal):
    config = SplatConfig(vocab_size=40, hidden_size=16, num_hidden_layers=2, is_causal=is_causal)
    assert isinstance(AutoModel.from_config(config), SplatModel)
    model = (SplatForCausalLM if is_causal else splat_hf.SplatForMaskedLM)(config)
    loss = model(ids(4, 20), labels=ids(4, 20, seed=1)).loss
    loss.backward()
    assert loss.item() == pytest.approx(math.log(40), abs=0.05)
    assert all(parameter.grad.abs().max() > 0 for parameter in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    if not is_causal:
        assert_close(model.model.layers[0].self_attn.address_proj.weight, torch.eye(16))


@every_kind
def test_the_config_survives_a_round_trip(kind):
    config = native_config(kind)
    assert SplatConfig.from_dict(config.to_dict()) == config


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hidden_size": 15, "is_causal": False}, "hidden_size=15 is odd"),
        ({"hidden_size": 12, "num_attention_heads": 4, "layer_types": [SOFTMAX]}, "twice num_attention_heads"),
        ({"address_temperature": 0}, "address_temperature=0.*above 0"),
        ({"temperature": 0.2}, "'temperature'.*address_temperature"),
        ({"layer_types": [SPLAT], "num_hidden_layers": 2}, "layer_types has 1 entries.*one entry per layer"),
        ({"layer_types": [SPLAT, "mamba2"]}, r"layer_types\[1\]='mamba2'.*deltaformer_attention"),
        ({"layer_types": [SPLAT, SOFTMAX], "deltaformer_layers": [0]}, r"deltaformer_layers=\[0\].*which are \[1\]"),
        ({"layer_types": [DELTAFORMER], "is_causal": False}, "Use is_causal=True"),
        ({"write_rule": "delta", "is_causal": False}, "write_rule='delta' has no effect without is_causal=True"),
        ({"head_gates": True}, "head_gates=True has no effect without is_causal=False"),
        ({"num_anchors": 4, "layer_types": [SOFTMAX]}, "num_anchors=4 has no effect"),
        ({"expert_size": 4}, "expert_size=4 has no effect without feed_forward"),
        ({"rope_theta": 500.0}, "rope_theta=500.0 has no effect"),
        ({"learned_decay": False, "token_shift": False}, "no position signal"),
    ],
)
def test_bad_fields_name_the_field_and_the_cure(fields, message):
    with pytest.raises(ValueError, match=message):
        SplatConfig(**fields)


def test_misuse_of_a_model_is_named():
    with pytest.raises(ValueError, match="every token sees its label"):
        SplatForCausalLM(native_config("encoder"))
    with pytest.raises(ValueError, match="cannot continue from a cache"):
        native("encoder")(ids(1, 3), cache=DynamicCache())
    with pytest.raises(ValueError, match="5 columns for 0 cached and 3 new"):
        native("splat")(ids(1, 3), attention_mask=torch.ones(1, 5))
    with pytest.raises(ValueError, match="exactly one of"):
        native("splat")()


@every_kind
@pytest.mark.parametrize("live", [[0, 1, 2], [8, 9, 10], [1, 5, 6]], ids=["right", "left", "between"])
def test_a_padded_row_equals_its_run_alone_even_with_nan_in_the_padding(kind, live):
    model, tokens, mask = native(kind).double(), ids(2, 11), torch.zeros(2, 11)
    mask[0, live] = mask[1] = 1
    embeddings = model.get_input_embeddings()(tokens).masked_fill(mask[..., None] == 0, torch.nan)
    logits = model(inputs_embeds=embeddings, attention_mask=mask).logits
    assert_close(logits[:1, live], model(tokens[:1, live]).logits)
    assert_close(logits[1:], model(tokens[1:]).logits)
    logits.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_empty_row_a_zero_vector_and_one_token_stay_finite(kind, dtype):
    model, embeddings = native(kind).to(dtype), torch.randn(2, 6, 16, dtype=dtype)
    embeddings[1, 2] = 0
    mask, labels = torch.tensor([[0], [1]]).expand(2, 6), ids(2, 6)
    loss = model(inputs_embeds=embeddings, attention_mask=mask, labels=labels.masked_fill(mask == 0, -100)).loss
    (loss + model(ids(1, 1)).logits.mean()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_kind
@pytest.mark.parametrize("extras", [{"use_cache": False}, {"use_cache": True, "attention_mask": torch.ones(1, 19)}])
def test_packed_documents_equal_their_runs_alone(kind, extras):
    model, tokens = native(kind).double(), ids(1, 19)
    positions = torch.cat([torch.arange(9), torch.arange(10)])[None]
    alone = torch.cat([model(document).logits for document in tokens.split([9, 10], dim=1)], dim=1)
    assert_close(model(tokens, position_ids=positions, **extras).logits, alone)


@every_kind
def test_documents_flattened_from_position_2_do_not_read_each_other(kind):
    model, collate = native(kind).double(), DataCollatorWithFlattening(return_tensors="pt")
    documents = [{"input_ids": row.tolist()} for row in ids(19).split([9, 1, 9])]

    def logits(documents):
        batch = collate(documents)
        return model(batch["input_ids"], position_ids=batch["position_ids"] + 2).logits

    assert_close(logits(documents), torch.cat([logits([document]) for document in documents], dim=1))


@every_kind
@torch.no_grad()
def test_the_feed_forward_in_spans_changes_nothing(kind, monkeypatch):
    model, inputs = native(kind).double(), (ids(2, 19), ids(2, 19, seed=1) > 8, torch.arange(19)[None] % 8)
    whole = model(*inputs).logits
    monkeypatch.setattr("splat_hf.modeling.native.trunk.span_length", lambda *_: 4)
    assert_close(model(*inputs).logits, whole)


@every_kind
def test_only_an_encoder_looks_ahead(kind):
    model, tokens = native(kind).double(), ids(1, 14)
    edited = tokens.index_fill(1, torch.tensor([9]), 0)
    change = (model(tokens).logits - model(edited).logits)[0, :9].abs().max()
    assert (change < 1e-12) == (kind in DECODERS)


@pytest.mark.parametrize("signal", ["learned_decay", "token_shift"])
def test_either_position_signal_lets_one_splat_layer_see_order(signal):
    model = native(
        "splat", layer_types=[SPLAT], **{"learned_decay": False, "token_shift": False, signal: True}
    ).double()
    first, second = model(torch.tensor([[1, 2, 3, 4, 5], [2, 1, 3, 4, 5]])).logits[:, -1]
    assert (first - second).abs().max() > 1e-4


def test_an_encoder_token_sees_each_neighbour_through_the_shift_alone():
    model, tokens = native("windows"), ids(1, 7)
    torch.nn.init.zeros_(model.model.layers[0].self_attn.o_proj.weight)
    change = (model(tokens).logits - model(tokens.index_fill(1, torch.tensor([3]), 0)).logits).abs().amax(dim=-1)
    assert change[0].nonzero().flatten().tolist() == [2, 3, 4]


@pytest.mark.parametrize("options", [{}, {"is_causal": False, "address_offset": True}], ids=["decoder", "encoder"])
def test_a_splat_layer_learns_to_carry_a_token_beyond_its_neighbours(options):
    """One of four markers hides among the first 12 of 16 tokens, and the last token must name it."""
    torch.manual_seed(0)
    fields = {"vocab_size": 20, "hidden_size": 32, "num_hidden_layers": 1, "num_labels": 4, "pad_token_id": 19}
    model = splat_hf.SplatForSequenceClassification(SplatConfig(**fields, **options))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def batch(rows):
        labels = torch.randint(4, (rows,))
        return torch.randint(4, 19, (rows, 16)).scatter(1, torch.randint(12, (rows, 1)), labels[:, None]), labels

    for _ in range(200):
        tokens, labels = batch(16)
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tokens, labels = batch(200)
    assert (model(tokens).logits.argmax(dim=-1) == labels).float().mean() > 0.9


def test_the_anchored_feed_forward_is_born_dense_and_then_follows_its_formula():
    x = torch.randn(2, 5, 16)
    born = SplatModel(native_config("mixed")).layers[0].mlp
    assert torch.equal(born(x), born.dense(x))
    assert born.gate_bias.tolist() == [-3, -3, -3]
    mlp = native("mixed").model.layers[0].mlp
    logits = normalize(x, dim=-1) @ normalize(mlp.anchors[0], dim=-1).T / 0.1
    weights = logits.sinh() / logits.cosh().sum(dim=-1, keepdim=True) * mlp.gate_bias.sigmoid()
    experts = zip(mlp.expert_up_proj.weight.chunk(3), mlp.expert_down_proj.weight.chunk(3, dim=1), strict=True)
    routed = sum(weights[..., k, None] * (silu(x @ up.T) @ down.T) for k, (up, down) in enumerate(experts))
    assert_close(mlp(x), mlp.dense(x) + routed)


@pytest.mark.parametrize("kind", ["mixed", "encoder"])
def test_every_head_gives_its_usual_loss(kind):
    tokens, labels = ids(2, 7), torch.tensor([2, 0])
    output = native(kind)(tokens, labels=tokens)
    logits, targets = (output.logits[:, :-1], tokens[:, 1:]) if kind in DECODERS else (output.logits, tokens)
    assert_close(output.loss, cross_entropy(logits.mT, targets))
    output = native(kind, splat_hf.SplatForSequenceClassification, num_labels=3)(tokens, labels=labels)
    assert_close(output.loss, cross_entropy(output.logits, labels))
    output = native(kind, splat_hf.SplatForTokenClassification, num_labels=3)(tokens, labels=tokens % 3)
    assert_close(output.loss, cross_entropy(output.logits.mT, tokens % 3))
    output = native(kind, splat_hf.SplatForQuestionAnswering)(tokens, start_positions=labels, end_positions=labels + 2)
    spans = cross_entropy(output.start_logits, labels) + cross_entropy(output.end_logits, labels + 2)
    assert_close(output.loss, spans / 2)


@pytest.mark.parametrize("kind", ["mixed", "encoder"])
def test_a_sequence_label_ignores_padding(kind):
    model, tokens = native(kind, splat_hf.SplatForSequenceClassification), ids(1, 5)
    padded = torch.cat([torch.nn.functional.pad(tokens, sides) for sides in ((3, 0), (0, 3))])
    assert_close(model(padded, attention_mask=padded != 0).logits, model(tokens).logits.expand(2, -1))


def test_hidden_states_tuples_and_kept_logits():
    model, tokens = native("mixed"), ids(2, 7)
    output = model(tokens, output_hidden_states=True)
    assert len(output.hidden_states) == 4
    assert_close(output.hidden_states[0], model.get_input_embeddings()(tokens))
    assert_close(model.lm_head(output.hidden_states[-1]), output.logits)
    assert_close(model(tokens, return_dict=False)[0], output.logits)
    assert_close(model(tokens, logits_to_keep=2).logits, output.logits[:, -2:])


@pytest.mark.parametrize("chosen", [[1], [0, 2], [-1]])
@pytest.mark.parametrize("head", [SplatModel, SplatForCausalLM])
def test_hidden_states_are_chosen_as_in_a_stock_model(head, chosen):
    model, stock, tokens = native("mixed", head), tiny_host(num_hidden_layers=3), ids(1, 5)
    SplatModel(SplatConfig(backbone_config=tiny_host().config))  # another class of the same name
    states, every = (model(tokens, output_hidden_states=choice).hidden_states for choice in (chosen, True))
    assert [state is None for state in states] == [
        state is None for state in stock(tokens, output_hidden_states=chosen).hidden_states
    ]
    assert all(
        state is None or torch.equal(state, full) for state, full in zip(states[::-1], every[::-1], strict=False)
    )


@pytest.mark.parametrize("kind", ["splat", "mixed", "encoder"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_layers_and_keeps_gradients_for_two_steps(kind, reentrant):
    plain, replaying, calls = native(kind).train(), native(kind).train(), []
    replaying.gradient_checkpointing_enable({"use_reentrant": reentrant})
    replaying.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    for step in range(2):
        for model in (plain, replaying):
            model(ids(2, 11, seed=step), labels=ids(2, 11), use_cache=True).loss.backward()
        assert_close([p.grad for p in replaying.parameters()], [p.grad for p in plain.parameters()])
    assert len(calls) == 4


@pytest.mark.parametrize("kind", ["mixed", "encoder"])
@pytest.mark.parametrize("length", [5, 40])
def test_lora_reaches_every_adapter_and_merges(kind, length):
    model = get_peft_model(native(kind), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    tokens = ids(2, length)
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    adapters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert any("layers.0.self_attn.v_proj" in name for name in adapters)
    assert all(parameter.grad.abs().max() > 0 for parameter in adapters.values())
    assert_close(model.merge_and_unload()(tokens).logits, output.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["mixed", "windows"])
def test_two_steps_and_a_resumed_two_equal_four(kind, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in ids(8, 11)]

    def train(model, folder, resume=None):
        arguments = TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
        return model.state_dict()

    whole = train(native(kind, hidden_dropout=0.1), "whole")
    resumed = train(native(kind, seed=1, hidden_dropout=0.1), "resumed", str(tmp_path / "whole" / "checkpoint-2"))
    assert_close(resumed, whole)
    assert not torch.allclose(whole["model.norm.weight"], native(kind).model.norm.weight)
