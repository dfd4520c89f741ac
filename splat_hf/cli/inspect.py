"""`splat-hf inspect MODEL`"""

import json

from ..flags import Parser


def head(text: str) -> tuple[int, int]:
    layer, index = map(int, text.split(","))
    return layer, index


def main(argv: list[str]) -> None:
    parser = Parser(prog="splat-hf inspect", description="Show the health and the slots of each splat layer.")
    add = parser.add_argument
    add("model", help="a folder or Hub model")
    add("--data", action="append", help="a file, a folder or a Hub dataset; may be repeated; by default a sample")
    add("--text-column", "--column", help="needed only if the name is unusual")
    add("--split", help="of a folder or Hub dataset; by default train")
    add("--length", type=int, help="tokens to run; by default four for each slot, from 512 to 8192")
    add("--slots", type=int, help="another budget for a converted decoder: the average over its KV heads")
    add("--head", type=head, action="append", metavar="LAYER,HEAD", help="list the tokens in this KV head's slots")
    add("--tokenizer", help="by default the model's own")
    add("--device", help="by default the accelerator, if there is one")
    add("--plot", metavar="FILE", help="draw the measures as a png, svg or pdf")
    add("--json", action="store_true", help="print JSON instead of a table")
    options = vars(parser.parse_args(argv))
    plot, as_json = options.pop("plot"), options.pop("json")

    from ..evaluation.inspection import inspect_model, print_inspection
    from ..evaluation.plots import check_plot_path, plot_layers
    from ..evaluation.tables import finite

    check_plot_path(plot)
    report = inspect_model(options.pop("model"), **options)
    if as_json:
        print(json.dumps(finite(report), indent=2))
    else:
        print_inspection(report)
    if plot:
        plot_layers(report["layers"], plot)
