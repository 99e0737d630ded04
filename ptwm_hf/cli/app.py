"""The commands and their options. Each imports its work only when it runs, so that `--help` is instant."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeGuard

import typer

import ptwm_hf
from ptwm_hf.errors import PtwmError, describe

if TYPE_CHECKING:
    from ptwm_hf.api.checkpoints import Location

Source = Annotated[str, typer.Argument(metavar="SRC", help="A weight file, a checkpoint folder or a Hub id.")]
Destination = Annotated[
    str | None,
    typer.Argument(metavar="[DST]", help="A file if SRC is one, and otherwise a folder.", show_default=False),
]
InPlace = Annotated[
    bool, typer.Option("--in-place", help="Convert SRC where it is: a file, a model, a folder of models or a cache.")
]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub id.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads to use. Default: one for each core.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress and no summary.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace files that already exist.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
MovedBase = Annotated[str | None, typer.Option(help="Where the checkpoint's base model is now.")]
_until_the_end = contextlib.ExitStack()  # of a command


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  ptwm-hf {line}" for line in lines)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_examples(
        "info HuggingFaceTB/SmolLM2-135M-Instruct",
        "compress HuggingFaceTB/SmolLM2-135M-Instruct smol",
        "verify smol --against HuggingFaceTB/SmolLM2-135M-Instruct",
        "decompress smol smol-plain",
    ),
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ptwm-hf {ptwm_hf.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Lossless compression for Hugging Face checkpoints."""


@app.command(
    epilog=_examples(
        "compress openai-community/gpt2 gpt2-small",
        "compress ~/.cache/huggingface/hub --in-place",
        "compress tuned tuned-diff --method rans --base-model HuggingFaceTB/SmolLM2-135M",
        "compress openai-community/gpt2 gpt2-4bit --lossy calibrated --lossy-bits 4.0",
        "compress my-model my-model-ptwm --push-to-hub my-name/my-model",
    )
)
def compress(
    src: Source,
    dst: Destination = None,
    in_place: InPlace = False,
    method: Annotated[str, typer.Option(help="huffman (fastest) or rans (smallest).")] = "huffman",
    base_model: Annotated[
        str | None, typer.Option(help="Store only the difference from this folder or Hub id.")
    ] = None,
    lossy: Annotated[
        str | None, typer.Option(help="Round matrices: calibrated, rowwise or fixed_point. Off by default.")
    ] = None,
    lossy_bits: Annotated[
        float | None, typer.Option(help="Bits for --lossy. Default: 4.0 a parameter for calibrated, and otherwise 8.")
    ] = None,
    calibration_text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Calibrate on this. Default: text that the model writes.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Calibrate there, such as cuda. It need not hold the model. Default: cpu.")
    ] = None,
    push_to_hub: Annotated[str | None, typer.Option(metavar="REPO", help="Then push DST to this repo.")] = None,
    private: Annotated[bool, typer.Option("--private", help="Make that repo private, if it is new.")] = False,
    revision: Revision = None,
    threads: Threads = None,
    force: Force = False,
    quiet: Quiet = False,
) -> None:
    """Compress a checkpoint. Under torchrun, the ranks share its shards."""
    from ptwm_hf.api.checkpoints import Calibration
    from ptwm_hf.cli import convert
    from ptwm_hf.codec.recipe import Recipe

    if lossy_bits is not None and not lossy:
        raise ValueError("--lossy-bits needs --lossy")
    whole_bits = int(lossy_bits) if lossy_bits is not None and lossy_bits.is_integer() else lossy_bits
    recipe = Recipe(method, lossy, whole_bits)  # type: ignore[arg-type]
    if (calibration_text or device) and not recipe.needs_calibration:
        raise ValueError(f"{'--device' if device else '--calibration-text'} needs --lossy calibrated")
    if private and not push_to_hub:
        raise ValueError("--private needs --push-to-hub")
    if in_place and push_to_hub:
        raise ValueError("--push-to-hub needs a DST")
    location = _locate(src, revision, base_model, threads, quiet)
    if _has_destination(dst, in_place):
        convert.run(
            location, dst, recipe, force, quiet, push_to_hub, private, Calibration(calibration_text, device=device)
        )
    elif not convert.run_in_place(location, recipe, quiet):
        raise typer.Exit(1)


@app.command(epilog=_examples("decompress gpt2-small gpt2-plain", "decompress small.safetensors plain.safetensors"))
def decompress(
    src: Source,
    dst: Destination = None,
    in_place: InPlace = False,
    base_model: MovedBase = None,
    revision: Revision = None,
    threads: Threads = None,
    force: Force = False,
    quiet: Quiet = False,
) -> None:
    """Restore the plain checkpoint, byte for byte.

    With --in-place it undoes `compress --in-place`. A model that was saved compressed is expanded only if SRC names it.
    """
    from ptwm_hf.cli import convert

    location = _locate(src, revision, base_model, threads, quiet)
    if _has_destination(dst, in_place):
        convert.run(location, dst, None, force, quiet)
    elif not convert.run_in_place(location, None, quiet):
        raise typer.Exit(1)


@app.command(epilog=_examples("verify gpt2-small", "verify gpt2-small --against openai-community/gpt2"))
def verify(
    src: Source,
    against: Annotated[str | None, typer.Option(metavar="PLAIN", help="Also compare every bit with this.")] = None,
    base_model: MovedBase = None,
    revision: Revision = None,
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Check every checksum, and name each bad tensor."""
    from ptwm_hf.cli import output, verify

    other = _locate(against, None, None, threads, quiet) if against else None
    report = verify.report(_locate(src, revision, base_model, threads, quiet), other)
    if as_json or not (quiet and report["ok"]):
        output.show(report, verify.render, as_json)
    raise typer.Exit(0 if report["ok"] else 1)


@app.command(epilog=_examples("quality gpt2-4bit --against openai-community/gpt2 --text mine.txt"))
def quality(
    src: Source,
    against: Annotated[str, typer.Option(metavar="PLAIN", help="The model that SRC was made from.")],
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Judge on this. Default: new text that PLAIN writes.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, max=1 << 20, help="How much of the text to use.")] = 4096,
    base_model: MovedBase = None,
    revision: Revision = None,
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure what a lossy model of text has lost."""
    from ptwm_hf.cli import output, quality

    ours, plain = _locate(src, revision, base_model, threads, quiet), _locate(against, None, None, threads, quiet)
    output.show(quality.report(ours, plain, text, tokens), quality.render, as_json)


@app.command(epilog=_examples("info gpt2-small", "info openai/whisper-tiny --json", "info ~/.cache/huggingface/hub"))
def info(
    src: Source, revision: Revision = None, threads: Threads = None, as_json: Json = False, quiet: Quiet = False
) -> None:
    """Show sizes by dtype and by layer, or estimate the saving."""
    from ptwm_hf.cli import info, output

    output.show(info.report(_locate(src, revision, None, threads, quiet)), info.render, as_json)


@app.command(epilog=_examples("compare openai-community/gpt2", "compare my-model --plot methods.png"))
def compare(
    src: Source,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the result; needs ptwm-hf[plot].")] = None,
    base_model: MovedBase = None,
    revision: Revision = None,
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Try our methods and others on a sample of the weights."""
    from ptwm_hf.cli import chart, compare, output

    if plot:
        chart.check(plot, force)
    report = compare.report(_locate(src, revision, base_model, threads, quiet))
    output.show(report, compare.render, as_json)
    if plot:
        chart.draw(report, plot)


@app.command(
    context_settings={"allow_interspersed_args": False},
    epilog=_examples("run -- python app.py", "run --keep-compressed -- transformers serve ./my-model"),
)
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGS]...", help="Run with no shell.")],
    keep_compressed: Annotated[
        bool, typer.Option("--keep-compressed", help="Hold the weights of each model compressed in memory.")
    ] = False,
    fused: Annotated[
        bool, typer.Option("--fused", help="The same, with faster products whose rounding may differ.")
    ] = False,
) -> None:
    """Run a Python program, and its children, with the plugin."""
    from ptwm_hf.cli.run import become

    become(command, keep_compressed, fused)


def _has_destination(dst: str | None, in_place: bool) -> TypeGuard[str]:
    if (dst is None) != in_place:
        raise typer.BadParameter("give either DST or --in-place")
    return not in_place


def _locate(name: str, revision: str | None, base_model: str | None, threads: int | None, quiet: bool) -> "Location":
    from huggingface_hub.utils import disable_progress_bars

    from ptwm_hf import progress
    from ptwm_hf.api.checkpoints import Location

    if not quiet and not sys.stderr.isatty():
        _until_the_end.enter_context(progress.logging_to_stderr())
    if quiet or not sys.stderr.isatty():
        disable_progress_bars()
    return Location(name, revision, base_model, threads)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # names need not fit the terminal's encoding
    try:
        with _until_the_end:
            app(prog_name="ptwm-hf")
    except (PtwmError, OSError, ValueError, MemoryError) as error:
        print(f"Error: {describe(error)}", file=sys.stderr)
        sys.exit(1)
