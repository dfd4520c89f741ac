"""Trace a module into an ONNX graph."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

from .onnx_layers import DOMAIN, SharedLayer, layers_apart
from .onnx_modules import OnePass
from .onnx_ops import OPSET, TRANSLATIONS

LENGTH = 7  # traced sizes differ from each other, and from 1, which the exporter would take for a constant


def graph_of(module: OnePass, say: Callable[[str], None]) -> ir.Model:
    """Where there is a state, the splat layers run their step form on one token, and their prompt form on more.

    A converted decoder's step only appends, so a token at a boundary takes the prompt form too.
    """
    say("Tracing the model")
    with layers_apart(module.model) as shared:
        model = _trace(module, LENGTH) if module.is_converted else _either_form(module)
    for name, layer in shared.items():
        say("Tracing the splat layer")
        body = _either_form(layer).graph
        _forget_sizes(body)
        model.functions[DOMAIN, name, ""] = ir.Function(DOMAIN, name, graph=body, attributes=[])
    return _tidied(model)


@torch.no_grad()
def _trace(module: OnePass | SharedLayer, length: int) -> ir.Model:
    inputs = module.example(length)
    axes = module.axes(inputs)
    open_sizes = {name: dict.fromkeys(own, torch.export.Dim.DYNAMIC) for name, own in axes.items()}
    # Left to capture the module itself, the ONNX exporter would meet a failure with other, slower attempts.
    program = torch.export.export(module, (inputs,), dynamic_shapes=(open_sizes,))
    converted = torch.onnx.export(
        program,
        input_names=list(inputs),
        output_names=program.call_spec.out_spec.context,
        dynamic_shapes=(axes,),
        opset_version=OPSET,
        custom_translation_table=TRANSLATIONS,
        optimize=False,  # its rewrites take `x + 1e-9` for `x`, and so would divide by an empty memory's mass
        verbose=False,
    )
    assert converted is not None
    return passes.CommonSubexpressionEliminationPass()(converted.model).model  # it does not look into a branch later


def _either_form(module: OnePass | SharedLayer) -> ir.Model:
    """With a state, a choice between two traces by the length of the first input."""
    prompt = _trace(module, LENGTH)
    if not module.has_state:
        return prompt
    step = _trace(module, 1)
    inputs, outputs = (
        [ir.Value(name=x.name, type=x.type, shape=x.shape) for x in ends]
        for ends in (prompt.graph.inputs, prompt.graph.outputs)
    )
    for name, graph in {"step": step.graph, "prompt": prompt.graph}.items():
        ir.convenience.replace_all_uses_with(graph.inputs, inputs)
        graph.inputs.clear()
        graph.name, nodes = name, list(graph.all_nodes())
        named: list[Any] = [*graph.initializers.values(), *nodes, *(x for node in nodes for x in node.outputs)]
        for x in named:
            x.name = f"{name}/{x.name}"
    test = _test_for_step(inputs, getattr(module, "step_condition", None))
    choice = ir.node("If", test[-1].outputs, {"then_branch": step.graph, "else_branch": prompt.graph}, outputs=outputs)
    opsets, functions = step.opset_imports | prompt.opset_imports, step.functions | prompt.functions
    graph = ir.Graph(inputs, outputs, nodes=[*test, choice], opset_imports=opsets, name="decoder")
    return ir.Model(graph, ir_version=prompt.ir_version, functions=list(functions.values()))


def _test_for_step(inputs: list[ir.Value], condition: str | None) -> list[ir.Node]:
    """Nodes whose last says whether the first input has one token, and the input named `condition` holds."""
    axis = [str(size) for size in inputs[0].shape or ()].index("length")
    length = ir.node("Shape", inputs[:1], {"start": axis, "end": axis + 1})
    one = ir.node("Constant", [], {"value_ints": [1]})
    is_one = ir.node("Equal", [*length.outputs, *one.outputs])
    both = [ir.node("And", [*is_one.outputs, x]) for x in inputs if x.name == condition]
    return [length, one, is_one, *both]


def _forget_sizes(body: ir.Graph) -> None:
    """A runtime takes sizes of one name to be equal, but a function's differ from call to call."""
    for x in (x for node in body.all_nodes() for x in node.outputs):
        if x.shape is not None:
            x.shape = ir.Shape([size if isinstance(size, int) or size == "batch" else None for size in x.shape])


def _tidied(model: ir.Model) -> ir.Model:
    """With no functions, each weight once, and what the sizes of the heads decide worked out."""
    fold_constants(passes.InlinePass()(model).model)
    return ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateHashedInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        passes.ClearMetadataAndDocStringPass(),  # each node would name its source files, and so the user's folders
    )(model).model
