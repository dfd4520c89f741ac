"""`splat-hf train [RECIPE.yaml] [--option VALUE ...]`"""


def main(argv: list[str]) -> None:
    from accelerate import PartialState

    from ..training.run import train

    results = train(argv)
    state = PartialState()
    for name, value in results.items():
        state.print(f"{name}: {value:.4g}")
    state.destroy_process_group()
