"""The attached layer, written out one query at a time."""

import torch
from torch.nn.functional import normalize


def code(layer, head, frame, x):
    x = x - layer.center[head, frame, 0]
    cosines = normalize(x @ layer.frame[head, frame], dim=-1) @ normalize(layer.anchors[head], dim=-1).T
    logits = cosines / layer.log_temperature[head].exp()
    return torch.cat([logits, -logits], dim=-1).softmax(dim=-1), x @ layer.strength[head, frame, :, 0]


def turn(x, angle):
    """Rotate the first 2 × len(angle) features, as Llama pairs them."""
    half = angle.shape[-1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * angle.cos() - second * angle.sin(), second * angle.cos() + first * angle.sin(), rest], -1)


def document(layer, query, key, value, angles, softmax, causal):
    """One unpadded document: query [Hq, T, D], key and value [H, T, D]. Returns the output and the last memory."""
    groups, length = len(query) // len(key), query.shape[1]
    token, outputs, memories = torch.arange(length), [], []
    for head in range(len(query)):
        kv, rows = head // groups, []
        # A decoder turns a key back by the angle of the query that pushes it out of the window.
        key_angles = angles[(token + layer.window).clamp_max(length - 1)] if causal else angles
        key_codes, strength = code(layer, kv, -1, turn(key[kv], -key_angles))
        query_codes, appetite = code(layer, kv, head % groups, turn(query[head], -angles))
        for t in range(length):
            visible = token <= t if causal else token >= 0
            exact = visible & (((t - token).abs() < layer.window) | (token < layer.sinks))
            distant = visible & ~exact
            weight = (4 * torch.tanh(strength / 4)).exp() * distant
            if causal:
                rate = layer.log_rate[kv].exp() + (1 / layer.reach if layer.reach else 0)
                weight = weight * (-rate * (t - layer.window - token).clamp_min(0)).exp()
                exact = exact & (t - token < (layer.reach or length))
            memory = (key_codes * weight[:, None]).T @ torch.cat([value[kv], torch.ones_like(value[kv, :, :1])], dim=1)
            read = query_codes[t] @ memory
            mass = read[-1] + 1e-9
            far = read[:-1] / mass
            output = far + far @ layer.value_map[head]
            if layer.window:
                scores = key[kv, exact] @ query[head, t] * softmax.scaling
                scores = softmax.softcap * torch.tanh(scores / softmax.softcap) if softmax.softcap else scores
                near = scores.softmax(dim=0) @ value[kv, exact]
                excess = scores.logsumexp(dim=0) - layer.gate_center[head, 0]
                slope, gain = layer.gate_log_slope[head, 0].exp(), layer.gate_log_gain[head, 0].exp()
                logit = mass.log() + gain * appetite[t] + layer.gate_bias[head, 0] - slope * excess
                output = near + distant.any() * logit.sigmoid() * (output - near)
            rows.append(output)
        outputs.append(torch.stack(rows))
        memories.append(memory)
    return torch.stack(outputs), torch.stack(memories[::groups])


def attached_oracle(layer, query, key, value, angles, live, starts, softmax, causal):
    """A batch with padding and documents: each document alone. Returns the output and each row's last memory."""
    output, memories = torch.zeros_like(query), {}
    for row in range(len(query)):
        documents = (starts[row] & live[row]).cumsum(dim=0)
        for number in documents[live[row]].unique():
            own = live[row] & (documents == number)
            inputs = (x[row][:, own] for x in (query, key, value))
            output[row][:, own], memories[row] = document(layer, *inputs, angles[row, own], softmax, causal)
    return output, memories
