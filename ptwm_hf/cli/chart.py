"""The chart that `compare --plot` draws."""

import importlib.util
from pathlib import Path

from ptwm_hf.cli.output import Report
from ptwm_hf.errors import BackendUnavailableError, PtwmError, printable


def check(path: Path, force: bool) -> None:
    """Fail before the measuring, not after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise BackendUnavailableError("--plot needs matplotlib; install ptwm-hf[plot]")
    if path.expanduser().exists() and not force:
        raise PtwmError(f"{path}: it already exists; pass --force to replace it")


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    methods = report["methods"][::-1]
    names = [method["name"] for method in methods]
    colours = ["#e8590c" if name.startswith("ptwm") else "#868e96" for name in names]
    figure = Figure(figsize=(10, 1.3 + 0.35 * len(names)), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    columns = [
        ("ratio", "Size (smaller is better)", "{:.3f}"),
        ("decode_mb_s", "Decode, MB/s", "{:,.0f}"),
        ("encode_mb_s", "Encode, MB/s", "{:,.0f}"),
    ]
    for panel, (key, title, style) in zip(panels, columns, strict=True):
        panel.bar_label(panel.barh(names, [method[key] for method in methods], color=colours), fmt=style, padding=3)
        panel.set_title(title, loc="left", fontsize=10)
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].axvline(report["entropy_floor"], color="black", linestyle=":", linewidth=1)
    panels[0].set_xlabel("dotted: order-0 entropy", fontsize=8)
    figure.suptitle(printable(f"{report['source']}, {report['threads']} thread(s)"), parse_math=False)
    figure.savefig(path.expanduser(), dpi=130)
