"""Puts the figures into docs/benchmarks.md, each table between the two comments that name it."""

import re

from matplotlib.figure import Figure

from benchmarks.common import HERE
from tt_ext.runtime.console import table

DOCS = HERE.parent / "docs"


def _steps(figures):
    found = figures["contenders"]
    stock = found["stock torchtune"]
    rows = [
        (
            name,
            f"{x['tokens_per_second']:.1f} ({x['range'][0]:.0f} to {x['range'][1]:.0f})",
            f"{x['tokens_per_second'] / stock['tokens_per_second']:.2f}",
            f"{x['peak_gib']:.1f}",
            f"{x['peak_gib'] / stock['peak_gib']:.2f}",
            f"{x['share_of_peak']:.0%}",
        )
        for name, x in found.items()
    ]
    columns = (
        "",
        "supervised tokens a second",
        "times stock",
        "peak GiB",
        "of stock's",
        "of the matrix peak",
    )
    against_trl = found["tt_ext"]["tokens_per_second"] / found["TRL GKD"]["tokens_per_second"]
    return (
        f"{table(columns, rows)}\n\ntt_ext is {against_trl:.2f} times as fast as TRL, whose best batch size was "
        f"{figures['trl_batch_size']}. The matrix peak was {figures['matrix_peak_gflops']:.0f} GFLOPS."
    )


def _loss(figures):
    seconds, memory = figures["Liger"]["seconds"], figures["Liger"]["tensor_gib"]
    rows = [
        (
            name,
            *(
                f"{v:.2f}"
                for v in (x["seconds"], seconds / x["seconds"], x["tensor_gib"], x["tensor_gib"] / memory)
            ),
        )
        for name, x in figures.items()
    ]
    return table(("", "seconds", "times as fast as Liger", "peak GiB of tensors", "of Liger's"), rows)


def _data(figures):
    rows = [
        (name, f"{x['seconds']:.1f}", f"{x['peak_gib']:.2f}", f"{x['fill']:.1%}")
        for name, x in figures["contenders"].items()
    ]
    return table((f"{figures['chats']:,} chats", "seconds", "peak GiB", "fill"), rows)


def _quantized(figures):
    rows = [
        (name, f"{x['weights_gib']:.2f}", f"{x['seconds']:.1f}", f"{x['kl']:.4f}")
        for name, x in figures.items()
    ]
    return table(("", "GiB of weights", "seconds a pack", "KL from fp32"), rows)


def _guard(figures):
    return table(
        ("student", "the guard's share of a step"), [(name, f"{x:.2%}") for name, x in figures.items()]
    )


def _implementations(figures):
    rows = [(name, f"{x:.1f}") for name, x in figures["tokens_per_second"].items()]
    low, high = figures["ratio_range"]
    return (
        f"{table(('modules', 'supervised tokens a second'), rows)}\n\nOn transformers' modules a step has "
        f"{figures['median_ratio']:.2f} of the speed: the median of pairs that range from {low:.2f} to {high:.2f}."
    )


def _gpt2(figures):
    rows = [
        (str(x["step"]), *(f"{x[name]:.3f}" for name in ("val_loss", "val_class_loss", "val_kd_loss")))
        for x in figures["validations"]
    ]
    columns = ("step", "validation loss", "cross-entropy", "KL from the teacher")
    return f"{table(columns, rows)}\n\nThe student saw {figures['tokens']:,} tokens."


def _export(figures):
    def share(values):
        return "{:.1%} ({:.1%} to {:.1%})".format(*values)

    rows = [
        (name, f"{x['gain']:.4f}", share(x["export"]), share(x["nearest"]))
        for name, x in figures["runs"].items()
    ]
    columns = ("trained", "gain, nats a token", "kept by `final/`", "kept by rounding to the nearest")
    return f"{table(columns, rows)}\n\nScored on {figures['chats']} chats with {figures['tokens']:,} supervised tokens."


TABLES = {
    "steps": _steps,
    "loss": _loss,
    "data": _data,
    "quantized": _quantized,
    "guard": _guard,
    "implementations": _implementations,
    "gpt2": _gpt2,
    "export": _export,
}


def _plot(contenders):
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    titles = {"tokens_per_second": "Supervised tokens a second", "peak_gib": "Peak memory, GiB"}
    colours = ["#0072b2" if name.startswith("tt_ext") else "#999999" for name in contenders]
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        axes.bar_label(
            axes.barh(list(contenders), [x[key] for x in contenders.values()], color=colours), fmt=" %.1f"
        )
        axes.set(title=title, ylim=(len(contenders) - 0.5, -0.5), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "benchmarks.png", dpi=110)


def publish(results):
    page = (DOCS / "benchmarks.md").read_text()
    for part, result in results.items():
        text = f"\n{TABLES[part](result['figures'])}\n\nMeasured on {result['machine']}.\n"
        print(text)
        page = re.sub(
            rf"(?s)(?<=<!-- {part} -->).*(?=<!-- end of {part} -->)", lambda _, text=text: text, page
        )
    (DOCS / "benchmarks.md").write_text(page)
    if "steps" in results:
        _plot(results["steps"]["figures"]["contenders"])
