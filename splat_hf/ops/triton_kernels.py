# mypy: allow-untyped-defs
"""The Triton kernels that `triton.py` launches. All arithmetic is fp32, and offsets are 64-bit.

Upper-case arguments are fixed at compile time. Triton reads annotations as kernel types, so the others have none.
"""

# Transformers refuses Hub code with a missing import, even in a file that never runs, unless it sits in a `try`.
try:
    import triton
    import triton.language as tl
except ImportError as error:
    raise ImportError("SPLAT_HF_TRITON=1 needs Triton. Install it, or unset the variable.") from error


@triton.jit
def _unit_vectors(pointers, mask):
    """Rows over their length, and the inverse lengths. A zero row stays zero."""
    x = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    norm = tl.sqrt(tl.sum(x * x, axis=1))
    scale = tl.where(norm > 1e-12, 1.0 / tl.maximum(norm, 1e-12), 0.0)[:, None]
    return x * scale, scale


@triton.jit
def _two_sided_softmax(logits, is_anchor):
    """The two halves of softmax([u, -u]). Columns beyond the codebook have u = 0, so they never set the shift."""
    shift = tl.max(tl.abs(logits), axis=1)[:, None]
    positive = tl.where(is_anchor, tl.exp(logits - shift), 0.0)
    negative = tl.where(is_anchor, tl.exp(-logits - shift), 0.0)
    scale = 1.0 / tl.sum(positive + negative, axis=1)[:, None]
    return positive * scale, negative * scale


@triton.jit
def address_forward(
    x,
    anchors,
    code,
    length,
    x_batch,
    x_head,
    x_token,
    code_batch,
    code_head,
    code_token,
    LEAST: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    ANCHOR_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program codes one block of tokens against one codebook. `x_batch` and the like are strides."""
    program, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    per_row = (length + TOKEN_BLOCK - 1) // TOKEN_BLOCK
    batch = program // per_row
    token = (program % per_row * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK))[:, None]
    anchor, column = tl.arange(0, ANCHOR_BLOCK), tl.arange(0, WIDTH_BLOCK)[None, :]
    is_anchor = anchor[None, :] < ANCHORS

    cell = (head * ANCHORS + anchor[:, None]) * WIDTH + column
    codebook = tl.load(anchors + cell, mask=(anchor[:, None] < ANCHORS) & (column < WIDTH), other=0.0)
    source = x + batch * x_batch + head * x_head + token * x_token + column
    unit, _ = _unit_vectors(source, (token < length) & (column < WIDTH))
    positive, negative = _two_sided_softmax(tl.dot(unit, tl.trans(codebook), input_precision=PRECISION), is_anchor)

    target = code + batch * code_batch + head * code_head + token * code_token + anchor[None, :]
    tl.store(target, tl.where(positive < LEAST, LEAST, positive), mask=(token < length) & is_anchor)
    tl.store(target + ANCHORS, tl.where(negative < LEAST, LEAST, negative), mask=(token < length) & is_anchor)


@triton.jit
def address_backward(
    x,
    anchors,
    grad_code,
    grad_x,
    grad_anchors,
    length,
    x_batch,
    x_head,
    x_token,
    code_batch,
    code_head,
    code_token,
    grad_batch,
    grad_head,
    grad_token,
    BLOCKS: tl.constexpr,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    ANCHOR_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """One program takes BLOCKS blocks of tokens, and writes its own part of `grad_anchors` [programs, H, K, D]."""
    program, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    per_row = (length + BLOCKS * TOKEN_BLOCK - 1) // (BLOCKS * TOKEN_BLOCK)
    batch, first = program // per_row, program % per_row * (BLOCKS * TOKEN_BLOCK)
    anchor, column = tl.arange(0, ANCHOR_BLOCK), tl.arange(0, WIDTH_BLOCK)[None, :]
    is_anchor, is_cell = anchor[None, :] < ANCHORS, (anchor[:, None] < ANCHORS) & (column < WIDTH)

    cell = (head * ANCHORS + anchor[:, None]) * WIDTH + column
    codebook = tl.load(anchors + cell, mask=is_cell, other=0.0)
    grad_codebook = tl.zeros((ANCHOR_BLOCK, WIDTH_BLOCK), tl.float32)
    for block in range(BLOCKS):
        start = first + block * TOKEN_BLOCK
        if start < length:
            token = (start + tl.arange(0, TOKEN_BLOCK))[:, None]
            in_x, in_code = (token < length) & (column < WIDTH), (token < length) & is_anchor
            unit, scale = _unit_vectors(x + batch * x_batch + head * x_head + token * x_token + column, in_x)
            logits = tl.dot(unit, tl.trans(codebook), input_precision=PRECISION)
            positive, negative = _two_sided_softmax(logits, is_anchor)

            source = grad_code + batch * code_batch + head * code_head + token * code_token + anchor[None, :]
            grad_positive = tl.load(source, mask=in_code, other=0.0).to(tl.float32)
            grad_negative = tl.load(source + ANCHORS, mask=in_code, other=0.0).to(tl.float32)
            mean = tl.sum(grad_positive * positive + grad_negative * negative, axis=1)[:, None]
            grad_logits = positive * (grad_positive - mean) - negative * (grad_negative - mean)

            # Normalising drops the radial part of the gradient: grad_unit · unit, which is grad_logits · logits.
            radial = tl.sum(grad_logits * logits, axis=1)[:, None]
            grad_unit = tl.dot(grad_logits, codebook, input_precision=PRECISION)
            target = grad_x + batch * grad_batch + head * grad_head + token * grad_token + column
            tl.store(target, (grad_unit - radial * unit) * scale, mask=in_x)
            grad_codebook += tl.dot(tl.trans(grad_logits), unit, input_precision=PRECISION)
    tl.store(grad_anchors + program * tl.num_programs(1) * ANCHORS * WIDTH + cell, grad_codebook, mask=is_cell)


@triton.jit
def decode_step(
    query,
    key,
    value,
    log_decay,
    starts,
    state,
    read,
    heads,
    query_batch,
    query_head,
    key_batch,
    key_head,
    value_batch,
    value_head,
    state_batch,
    state_head,
    state_feature,
    state_column,
    GROUP: tl.constexpr,
    FEATURES: tl.constexpr,
    VALUES: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    FEATURE_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """One program owns a block of columns of one state: S ← decay · S + key ⊗ [value, 1], then read = queryᵀ S."""
    row = tl.program_id(0).to(tl.int64)
    batch, head = row // heads, row % heads
    column = (tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[None, :]
    member = tl.arange(0, GROUP_BLOCK)[:, None]

    decay = 1.0
    if log_decay is not None:
        decay = tl.exp(tl.load(log_decay + row).to(tl.float32))
    if starts is not None:
        decay = tl.where(tl.load(starts + batch) != 0, 0.0, decay)
    written = tl.load(value + batch * value_batch + head * value_head + column, mask=column < VALUES, other=0.0)
    written = tl.where(column < VALUES, written.to(tl.float32), 1.0)

    queries = query + batch * query_batch + (head * GROUP + member) * query_head
    columns = state + batch * state_batch + head * state_head + column * state_column
    total = tl.zeros((GROUP_BLOCK, VALUE_BLOCK), tl.float32)
    for start in range(0, FEATURES, FEATURE_BLOCK):
        feature = start + tl.arange(0, FEATURE_BLOCK)
        is_feature = feature < FEATURES
        code = tl.load(key + batch * key_batch + head * key_head + feature, mask=is_feature, other=0.0)
        cells, is_cell = columns + feature[:, None] * state_feature, is_feature[:, None] & (column <= VALUES)
        memory = tl.load(cells, mask=is_cell, other=0.0) * decay + code.to(tl.float32)[:, None] * written
        tl.store(cells, memory, mask=is_cell)
        readers = tl.load(queries + feature[None, :], mask=(member < GROUP) & is_feature[None, :], other=0.0)
        total += tl.dot(readers.to(tl.float32), memory, input_precision="ieee")
    tl.store(read + (row * GROUP + member) * (VALUES + 1) + column, total, mask=(member < GROUP) & (column <= VALUES))
