"""`glmchat bench quality`."""

from pathlib import Path
from typing import Annotated

import typer

from glmchat.cli.flags import JsonFlag
from glmchat.cli.output import print_json, print_text, stderr_reporter
from glmchat.options import ModelOptions


def run(
    text: Annotated[Path, typer.Argument(metavar="FILE", help="Text like that you will use.")],
    options: ModelOptions,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most to read.")] = 1024,
    original: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Compare with this model, such as a prepared one's source."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare a setting's predictions with those of --exact, on a text file.

    KL is how far each next-token distribution moves, in nats.
    """
    from glmchat.bench.quality import measure_quality

    with stderr_reporter() as report:
        result = measure_quality(options, original or options.model, text, tokens, report)
    if as_json:
        print_json(result)
        return
    print_text(
        f"{result['model']} against {result['original']} --exact, on {result['tokens']:,} tokens\n"
        f"KL               {result['kl']:.4f} (99th percentile {result['kl_p99']:.3f})\n"
        f"Top-1 agreement  {result['top1_agreement']:.1%}"
    )
