"""What an encoder-decoder's decoder is calibrated on: its teacher's own answers to the calibration inputs."""

from typing import Any

import torch

from ..configuration.stacks import stacks_of
from ..modeling.cache import carried_cache
from .inputs import Batch
from .teacher import as_teacher, on_device, run_trunk

ANSWER_LENGTH = 256


def answer_length(model: Any, input_length: int) -> int:
    """Long enough to evict, unless the decoder's positions end before that."""
    wanted = max(min(input_length, ANSWER_LENGTH), 2 * (model.config.window + model.config.sinks + 1))
    return min(wanted, stacks_of(model.config.backbone_config)[0].limit or wanted)


def encoded(model: Any, batch: Batch) -> Batch:
    """The batch with the teacher's `encoder_outputs`, which cost far more than the decoder that reads them."""
    with as_teacher(model):
        return batch | {"encoder_outputs": run_trunk(model, batch).last_hidden_state.cpu()}


def answered(model: Any, batch: Batch, length: int, seed: int) -> Batch:
    """The batch with `decoder_input_ids`, sampled with no end. A model with another head reads its input again."""
    if not model.can_generate():
        return batch | {"decoder_input_ids": batch["input_ids"][:, :length]}
    settings = model.generation_config
    given = on_device(model, batch if "encoder_outputs" in batch else encoded(model, batch))
    start = next(i for i in (settings.decoder_start_token_id, settings.bos_token_id, 0) if i is not None)
    generator, rows = torch.Generator().manual_seed(seed), len(next(iter(batch.values())))
    ids = [torch.full((rows, 1), start)]
    cache: dict[str, Any] = {}
    with as_teacher(model):
        for _ in range(length - 1):
            output = model(**given, **on_device(model, {"decoder_input_ids": ids[-1]}), use_cache=True, **cache)
            cache, logits = carried_cache(output), output.logits[:, -1].float().cpu()
            logits[:, [] if settings.eos_token_id is None else settings.eos_token_id] = -torch.inf
            best = logits.topk(min(20, logits.shape[-1]))
            ids.append(best.indices.gather(1, best.values.softmax(-1).multinomial(1, generator=generator)))
    return batch | {"decoder_input_ids": torch.cat(ids, dim=1)}
