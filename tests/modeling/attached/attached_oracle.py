"""The attached layer, written out one query at a time, on vectors that hold no rotation."""

import math

import torch
from torch.nn.functional import normalize, silu


def code(layer, head, frame, x):
    x = x - layer.center[head, frame, 0]
    cosines = normalize(x @ layer.frame[head, frame], dim=-1) @ normalize(layer.anchors[head], dim=-1).T
    logits = cosines / layer.log_temperature[head].exp()
    return torch.cat([logits, -logits], dim=-1).softmax(dim=-1), x @ layer.strength[head, frame, :, 0]


def turn(x, angle, scale=1.0):
    """Rotate the first 2 × len(angle) features, as Llama pairs them."""
    half, cos, sin = angle.shape[-1], angle.cos() * scale, angle.sin() * scale
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def standings(layer, key, value, head):
    scorer, length = getattr(layer, "scorer", None), key.shape[1]
    if scorer is None:
        return [(0, token) for token in range(length)]
    features = ((torch.cat([key, value]).transpose(0, 1).flatten(1) - scorer.center) / scorer.spread).clamp(-6, 6)
    inner = features @ scorer.inner
    scores = (
        inner[:, 32 + head] + silu(inner[:, :32]) @ scorer.outer[:, head] + scorer.slope[head] * torch.arange(length)
    )
    return [(math.trunc(score * 256), token) for token, score in enumerate(scores.tolist())]


def evicted_by_query(layer, key, value, head):
    """For each query, the tokens that have left both window and slots so far, in the order in which they left."""
    budget = getattr(layer, "budget", None)
    if budget is None:
        yield from (list(range(query + 1)) for query in range(key.shape[1]))
        return
    standing, held, gone, scored = standings(layer, key, value, head), [], [], layer.sinks
    for query in range(key.shape[1]):
        if query % budget.block == 0 and query >= budget.exact:
            held += standing[scored : max(query - layer.window + 1, 0)]
            scored = max(scored, query - layer.window + 1)
            held.sort()
            lowest = held[: max(len(held) - budget.slots[head], 0)]
            held, gone = held[len(lowest) :], gone + sorted(token for _, token in lowest)
        yield list(gone)


def shifted_positions(layer, positions):
    """For each query, the positions at which it sees the tokens."""
    budget, shift = getattr(layer, "budget", None), 0
    for query in range(len(positions)):
        if budget and budget.length:
            blocks = budget.length // budget.block
            first, period = blocks * budget.block, blocks // 2 * budget.block
            if query >= first and (query - first) % period == 0:
                shift = max(shift, int(positions[query - 1]) + 1 - (first - period))
        yield (positions - shift).clamp_min(0)


def document(layer, query, key, value, positions, rotary, softmax, bias=None, extra=None):
    """One unpadded document: query [Hq, T, D], key and value [H, T, D]. Returns the output and the last memory."""
    groups, length, causal = len(query) // len(key), query.shape[1], hasattr(layer, "log_rate")
    seen_at = list(shifted_positions(layer, positions))
    token, outputs, memories, (frequencies, scale) = torch.arange(length), [], [], rotary
    for head in range(len(query)):
        kv, rows = head // groups, []
        key_codes, strength = code(layer, kv, -1, turn(key[kv], -layer.address_turn * frequencies, layer.address_gain))
        query_codes, appetite = code(layer, kv, head % groups, turn(query[head], 0 * frequencies, layer.address_gain))
        evicted = causal and list(evicted_by_query(layer, key, value, kv))
        for t in range(length):
            weight, distance = (4 * torch.tanh(strength / 4)).exp(), seen_at[t][t] - seen_at[t]
            if causal:
                distant = torch.isin(token, torch.tensor(evicted[t], dtype=torch.long))
                exact = ~distant & (token <= t)
                later_writes = torch.zeros(length, dtype=torch.long)
                later_writes[evicted[t]] = torch.arange(len(evicted[t])).flip(0)
                rate = layer.log_rate[kv].exp() + (1 / layer.reach if layer.reach else 0)
                weight = weight * (-rate * later_writes).exp()
            else:
                exact = ((t - token).abs() < layer.window) | (token < layer.sinks)
                distant = ~exact
            written = key_codes * (weight * distant)[:, None]
            memory = written.T @ torch.cat([value[kv], torch.ones_like(value[kv, :, :1])], dim=1)
            read = query_codes[t] @ memory
            mass = read[-1] + 1e-9
            far = read[:-1] / mass
            output = far + far @ layer.value_map[head]
            if layer.window:
                seen_from = turn(query[head, t].expand(length, -1), distance[:, None] * frequencies, scale**2)
                scores = (seen_from * key[kv]).sum(dim=1)[exact] * softmax.scaling
                scores = softmax.softcap * torch.tanh(scores / softmax.softcap) if softmax.softcap else scores
                values = value[kv, exact]
                if bias is not None:
                    radius = bias.shape[1] // 2
                    scores = scores + bias[head, (token - t).clamp(-radius, radius) + radius][exact]
                if extra is not None:
                    scores, values = (
                        torch.cat([scores, extra[1][head, t]]),
                        torch.cat([values, extra[0][head, t, None]]),
                    )
                near = scores.softmax(dim=0) @ values
                excess = scores.logsumexp(dim=0) - layer.gate_center[head, 0]
                slope, gain = layer.gate_log_slope[head, 0].exp(), layer.gate_log_gain[head, 0].exp()
                logit = mass.log() + gain * appetite[t] + layer.gate_bias[head, 0] - slope * excess
                opening = 1 if layer.opening is None else torch.tanh(30 * layer.opening[head, 0])
                output = near + distant.any() * opening * logit.sigmoid() * (output - near)
            rows.append(output)
        outputs.append(torch.stack(rows))
        memories.append(memory)
    return torch.stack(outputs), torch.stack(memories[::groups])


def attached_oracle(layer, query, key, value, live, positions, rotary, softmax, bias=None, extra=None):
    """A batch with padding and documents: each document alone. Returns the output and each row's last memory."""
    output, memories = torch.zeros_like(query), {}
    for row in range(len(query)):
        documents = ((positions[row] == 0) & live[row]).cumsum(dim=0)
        for number in documents[live[row]].unique():
            own = live[row] & (documents == number)
            inputs = (x[row][:, own] for x in (query, key, value))
            output[row][:, own], memories[row] = document(
                layer, *inputs, positions[row, own], rotary, softmax, bias, extra and [x[row][:, own] for x in extra]
            )
    return output, memories
