"""The commands and their options. Each imports its work only when it runs, so that `--help` is instant."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, TypeGuard

import typer

import ptwm_hf
from ptwm_hf.errors import PtwmError, describe, printable
from ptwm_hf.integrations.state import run_environment

if TYPE_CHECKING:
    from ptwm_hf.api.checkpoints import Location

Source = Annotated[str, typer.Argument(metavar="SRC", help="A weight file, a checkpoint folder or a Hub id.")]
Destination = Annotated[
    str | None,
    typer.Argument(metavar="[DST]", help="A file if SRC is a file, and otherwise a folder.", show_default=False),
]
InPlace = Annotated[bool, typer.Option("--in-place", help="Replace the files of SRC instead of writing a copy to DST.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub id.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Threads to use. Default: one for each core.")]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress and no summary.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace files that already exist.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
MovedBase = Annotated[str | None, typer.Option(help="Where the checkpoint's base model is, if it has moved.")]
_command_scope = contextlib.ExitStack()  # closed when the command ends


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
    """Compress the weights of Hugging Face checkpoints: without loss, or rounded to 2-8 bits a parameter."""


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
    method: Annotated[str, typer.Option(help="huffman (fastest) or rans (smallest). Both are lossless.")] = "huffman",
    base_model: Annotated[
        str | None, typer.Option(help="Store only the difference from this folder or Hub id. Loading then needs it.")
    ] = None,
    lossy: Annotated[
        str | None, typer.Option(help="Round the matrices, which loses precision: calibrated, rowwise or fixed_point.")
    ] = None,
    lossy_bits: Annotated[
        float | None, typer.Option(help="Bits a parameter for --lossy. Default: 4.0 for calibrated, and otherwise 8.")
    ] = None,
    calibration_text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The text to calibrate on. Default: text that the model writes.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="The device to calibrate on, such as cuda. The model need not fit on it. Default: cpu."),
    ] = None,
    push_to_hub: Annotated[str | None, typer.Option(metavar="REPO", help="Push DST to this repo afterwards.")] = None,
    private: Annotated[
        bool, typer.Option("--private", help="Make the repo of --push-to-hub private, if it is new.")
    ] = False,
    revision: Revision = None,
    threads: Threads = None,
    force: Force = False,
    quiet: Quiet = False,
) -> None:
    """Compress a checkpoint, losslessly unless --lossy is given.

    Under torchrun, the ranks divide the shards among them.

    With --in-place, SRC is a safetensors file, an index, a folder of models, a cache or a part of one, or the Hub id of
    a cached model. Links to folders, .git and .cache folders, datasets and Spaces are left out. Files keep their mode,
    their time and, if possible, their owner. Another --method converts compressed models again, except differences and
    lossy ones. The exit code is 1 if a model is damaged, if one changed meanwhile, or if none could be converted.
    """
    from ptwm_hf.api.checkpoints import Calibration
    from ptwm_hf.cli import convert
    from ptwm_hf.codec.recipe import Recipe

    if lossy_bits is not None and not lossy:
        raise ValueError("--lossy-bits needs --lossy")
    if lossy_bits is not None and lossy_bits.is_integer():
        lossy_bits = int(lossy_bits)  # the other modes take only integers
    recipe = Recipe(method, lossy, lossy_bits)  # type: ignore[arg-type]
    if (calibration_text or device) and not recipe.needs_calibration:
        raise ValueError(f"{'--device' if device else '--calibration-text'} needs --lossy calibrated")
    if private and not push_to_hub:
        raise ValueError("--private needs --push-to-hub")
    if in_place and push_to_hub:
        raise ValueError("--push-to-hub needs a DST")
    location = _locate(src, revision, base_model, threads, quiet)
    if _has_destination(dst, in_place):
        calibration = Calibration(calibration_text, device=device)
        convert.run(location, dst, recipe, force, quiet, push_to_hub, private, calibration)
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
    """Write a checkpoint as plain safetensors.

    Lossless compression is undone byte for byte. A lossy checkpoint gives its rounded weights.

    With --in-place, this undoes `compress --in-place`. A model that was saved compressed is expanded only if SRC is its
    own folder, weight file or index. A calibrated model that is expanded cannot be made small again without more loss.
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
    against: Annotated[
        str | None, typer.Option(metavar="PLAIN", help="Also compare every bit with this checkpoint.")
    ] = None,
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
        Path | None, typer.Option(metavar="FILE", help="The text to measure on. Default: new text that PLAIN writes.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, max=1 << 20, help="How many tokens of the text to use.")] = 4096,
    base_model: MovedBase = None,
    revision: Revision = None,
    threads: Threads = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure how far a lossy language model is from its original."""
    from ptwm_hf.cli import output, quality

    ours, plain = _locate(src, revision, base_model, threads, quiet), _locate(against, None, None, threads, quiet)
    output.show(quality.report(ours, plain, text, tokens), quality.render, as_json)


@app.command(epilog=_examples("info gpt2-small", "info openai/whisper-tiny --json", "info ~/.cache/huggingface/hub"))
def info(
    src: Source, revision: Revision = None, threads: Threads = None, as_json: Json = False, quiet: Quiet = False
) -> None:
    """Show a checkpoint's sizes, and what compression would save.

    For a folder of models or a cache, it prints a row for each model.
    """
    from ptwm_hf.cli import info, output

    output.show(info.report(_locate(src, revision, None, threads, quiet)), info.render, as_json)


@app.command(epilog=_examples("compare openai-community/gpt2", "compare my-model --plot methods.png"))
def compare(
    src: Source,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw a chart. This needs ptwm-hf[plot].")] = None,
    base_model: MovedBase = None,
    revision: Revision = None,
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Compare compressors on a 16 MB sample of the weights.

    They are our methods, gzip, lzma, zstd and, if it is installed, ZipNN. Here the default is one thread.
    """
    from ptwm_hf.cli import compare, output

    if plot:
        compare.check_chart(plot, force)
    report = compare.report(_locate(src, revision, base_model, threads, quiet))
    output.show(report, compare.render, as_json)
    if plot:
        compare.draw_chart(report, plot)


@app.command(
    context_settings={"allow_interspersed_args": False},
    epilog=_examples("run -- python app.py", "run --keep-compressed -- transformers serve ./my-model"),
)
def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND [ARGS]...", help="The program and its arguments. No shell is used."),
    ],
    keep_compressed: Annotated[
        bool,
        typer.Option(
            "--keep-compressed",
            help="Keep each model's weights compressed in memory, mapped from its file where possible. "
            "Do not overwrite that file in place while the program runs.",
        ),
    ] = False,
    fused: Annotated[
        bool,
        typer.Option(
            "--fused",
            help="As --keep-compressed, and multiply straight from the compressed weights. "
            "Results may round differently.",
        ),
    ] = False,
) -> None:
    """Run a Python program, and its children, with the plugin.

    The program replaces this command (on Windows, the command waits), so streams, signals and the exit code are the
    program's own. The exit code is 127 if there is no such program, and 126 if it cannot be run.

    It works through a sitecustomize module on PYTHONPATH; your own sitecustomize still runs. The options skip a model
    that has a quantization_config or uses tensor parallelism.
    """
    _replace_process(command, run_environment(os.environ, keep_compressed, fused))


def _replace_process(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Run `command` in place of this process."""
    try:
        if sys.platform == "win32":  # whose exec does not wait
            signal.signal(signal.SIGINT, lambda *_: None)  # the console sends it to the program too
            sys.exit(subprocess.call(command, env=environment))
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        if not command[0]:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(printable(f"Error: cannot run {command[0]}: {error.strerror}"), file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as shells do


def _has_destination(dst: str | None, in_place: bool) -> TypeGuard[str]:
    """Tell whether a copy is to be written. Exactly one of DST and --in-place must be given."""
    if (dst is None) != in_place:
        raise typer.BadParameter("give either DST or --in-place")
    return not in_place


def _locate(name: str, revision: str | None, base_model: str | None, threads: int | None, quiet: bool) -> "Location":
    """Return the checkpoint that a command works on, and set how the command shows its progress."""
    from huggingface_hub.utils import disable_progress_bars

    from ptwm_hf import progress
    from ptwm_hf.api.checkpoints import Location

    if not quiet and not sys.stderr.isatty():
        _command_scope.enter_context(progress.logging_to_stderr())
    if quiet or not sys.stderr.isatty():
        disable_progress_bars()
    return Location(name, revision, base_model, threads)


def main() -> None:
    """Run the command line, and print an expected error as one line."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # names need not fit the terminal's encoding
    try:
        with _command_scope:
            app(prog_name="ptwm-hf")
    except (PtwmError, OSError, ValueError, MemoryError) as error:
        print(f"Error: {describe(error)}", file=sys.stderr)
        sys.exit(1)
