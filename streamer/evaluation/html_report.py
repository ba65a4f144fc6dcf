"""Renders the evaluation as a self-contained HTML page, with plots narrow enough for a phone."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from streamer.evaluation.results import MIN_BOOTSTRAP_MEETINGS, ResultRow, get_published_rows
from streamer.evaluation.tables import Table, build_class_table, build_summary_tables

_INTRODUCTION = (
    "A dialogue act is a segment of one speaker's words with one function, such as a question or "
    "an agreement. Each system segments the words into acts and labels them, and is scored against "
    "the corpus's reference acts. The main metric is DER, the dialogue act error rate: the "
    "percentage of reference acts not found with exactly the same words and label. Lower is better."
)

_DEFINITIONS = {
    "System": "The model, then its commit rule. Fast, balanced and accurate are streaming rules, "
    "in order of increasing lag. Offline decodes the whole meeting first.",
    "Words": "The source of the words: the corpus (reference), the corpus with simulated errors, "
    "or a recogniser.",
    "Paper": "Offline results on the paper's own test set: Zimmermann et al. (2005) for MRDA, and "
    "Dielmann and Renals (2007) for AMI.",
    "95% interval": "A bootstrap interval over meetings, for the previous column. With under "
    f"{MIN_BOOTSTRAP_MEETINGS} meetings it is too narrow.",
    "Word errors": "Substitutions, deletions and insertions, divided by the reference words.",
    "Acts not heard": "Deleted acts: the part of DER in which no word of the act was recognised.",
    "Cut wrongly": "Missegmented acts: the part of DER with wrong boundaries.",
    "Labelled wrongly": "The part of DER with correct boundaries and a wrong label.",
    "Backchannels right": 'Acts such as "yeah" and "mm-hmm" with the correct words and label.',
    "Acts invented": "Inserted acts, which contain no word of any reference act.",
    "DER": "Reference acts not found with the same words and label.",
    "DSER": "Dialogue act segmentation error rate: reference acts not found with the same words, "
    "regardless of the label.",
    "Strict": "Words in the acts that DER counts or, for segmentation, that DSER counts.",
    "NIST-SU": "Missed and false boundaries, divided by the reference acts, so it can exceed 100. "
    "For recognition, a boundary that ends a mislabelled act also counts.",
    "Lenient": "Words with the wrong label, regardless of the boundaries.",
    "Tagging": "Mislabelled acts when the reference boundaries are given.",
    "Boundary": "Missed and false boundaries, divided by the words.",
    "Total": "Wall time from the end of an act until it is committed: commit lag plus compute lag.",
    "Commit": "The same on the audio clock: recognition lag plus decoding lag.",
    "Recognition": "From the end of an act until its last word is stable. It is measured only when "
    "a recogniser runs on audio. Otherwise the commit lag excludes it.",
    "Decoding": "From then until the act is committed.",
    "Compute": "The time that the act waited for computation, including the second pass and any "
    "backlog, if the audio arrives in real time.",
    "DER over offline": "Streaming DER minus the same system's offline DER, in points.",
    "Drafts reworded": "Drafts (partial results) that retracted a word of the previous draft.",
    "Relabelled": "Drafts that changed the label.",
    "Calibration error": "The mean difference between the confidence and the accuracy of acts, "
    "over ten bins. 0 is best.",
    "ms a word": "CPU time for decoding.",
    "Most often taken for": "The most frequent wrong label for these acts, and its count.",
    "F1": "The harmonic mean of precision and recall for exactly correct acts. Higher is better.",
}
"""Keyed by column heading, without its unit."""

_PLOT_SIZE_INCHES = (4.4, 3.4)
_MARKERS, _PAPER_MARKERS = "os^Dv<>ph", "x+1*"
_GRAY_STYLE: dict[str, Any] = {"color": "#444", "linestyle": ""}
_CSS = """
body { font: 16px/1.4 system-ui, sans-serif; max-width: 72rem; margin: 0 auto; padding: 1rem }
h1, summary, th:first-child, td:first-child { overflow-wrap: anywhere }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin: 2rem 0 .5rem } p, dl { max-width: 48rem }
.wide { overflow-x: auto } .plots { display: flex; flex-wrap: wrap; gap: 0 2rem }
figure { flex: 1 1 20rem; max-width: 32rem; margin: 0 } figure img { width: 100% }
table { border-collapse: separate; border-spacing: 0; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .5rem; text-align: right; border-bottom: 1px solid #ddd; font-size: .9rem }
td:not(.text) { white-space: nowrap } .text { text-align: left }
tr > :first-child { position: sticky; left: 0; min-width: 6rem; background: white }
.paper { color: #666; font-style: italic } summary { cursor: pointer; margin: .6rem 0 }
i { display: inline-block; width: .7em; height: .7em; margin-right: .35em; border-radius: 2px }
dl { font-size: .85rem; color: #444 } dl div { margin: .2rem 0 }
details img { max-width: max(100%, 36rem) }
@media (min-width: 60rem) { td.text { min-width: 10rem } }
dt, dd { display: inline; margin: 0 } dt { font-weight: bold }
"""


def _assign_styles[T](names: Iterable[str], styles: Iterable[T]) -> dict[str, T]:
    return dict(zip(dict.fromkeys(names), cycle(styles)))


def assign_system_colors(rows: Sequence[ResultRow]) -> dict[str, str]:
    """Gray is reserved for the published results."""
    palette = [to_hex(colormaps["tab20"](index)) for index in range(20) if index // 2 != 7]
    return _assign_styles((row.system for row in rows), palette[::2] + palette[1::2])


def plot_errors(
    tags: str,
    rows: Sequence[ResultRow],
    colors: Mapping[str, str],
    x_label: str,
    get_x: Callable[[ResultRow], float | None],
    get_series: Callable[[ResultRow], str],
) -> Figure:
    """Plot DER. Offline rows (`get_x` returns None) and published results get a side panel."""
    markers, papers = _assign_styles(map(get_series, rows), _MARKERS), get_published_rows(tags)
    paper_markers = _assign_styles((system for system, _ in papers), _PAPER_MARKERS)
    curves: dict[tuple[str, str], list[ResultRow]] = defaultdict(list)
    offline_rows: list[ResultRow] = []
    for row in rows:
        (offline_rows if get_x(row) is None else curves[row.system, get_series(row)]).append(row)
    legend_labels = markers | {f"Paper: {name}": marker for name, marker in paper_markers.items()}
    handles = [
        *(Line2D([], [], color=color, label=system) for system, color in colors.items()),
        *(Line2D([], [], marker=m, label=name, **_GRAY_STYLE) for name, m in legend_labels.items()),
    ]
    categories = ["Offline"] * bool(offline_rows) + [f"Paper,\n{words}" for _, words in papers]
    positions = _assign_styles(categories, range(len(categories)))
    figure = Figure(_PLOT_SIZE_INCHES, layout="constrained")
    widths = [width for width in (3 * bool(curves), 0.6 * len(positions)) if width]
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]

    def draw_curve(panel: Any, xs: Sequence[float | None], curve: Sequence[ResultRow]) -> None:
        points = ((x, r.errors["der"], *r.intervals["der"]) for x, r in zip(xs, curve, strict=True))
        x, der, low, high = np.array(sorted(points)).T
        style = {"color": colors[curve[0].system], "marker": markers[get_series(curve[0])]}
        panel.errorbar(x, der, np.abs([der - low, high - der]), capsize=3, **style)

    for curve in curves.values():
        draw_curve(panels[0], [get_x(row) for row in curve], curve)
        panels[0].set_xlabel(x_label)
    for number, row in enumerate(offline_rows, 1):
        draw_curve(panels[-1], [0.8 * number / (len(offline_rows) + 1) - 0.4], [row])
    for (system, words), errors in papers.items():
        x, marker = positions[f"Paper,\n{words}"], paper_markers[system]
        panels[-1].plot(x, errors["der"], marker=marker, ms=8, **_GRAY_STYLE)
    if positions:
        panels[-1].set_xticks(list(positions.values()), list(positions), rotation=90)
        panels[-1].set_xlim(-0.5, len(positions) - 0.5)
    panels[0].set_ylabel("DER, %")
    for panel in panels:
        panel.grid(axis="y", alpha=0.3)
    column_count = 1 if max(map(len, [*colors, *legend_labels])) > 24 else 2
    figure.legend(
        handles=handles, loc="upper left", bbox_to_anchor=(0, 0), ncols=column_count, frameon=False
    )
    return figure


def _plot_confusion_matrix(row: ResultRow) -> Figure:
    labels, columns = list(row.confusion), list(next(iter(row.confusion.values())))
    counts = np.array([list(predicted.values()) for predicted in row.confusion.values()])
    row_mask, column_mask = counts.any(1), counts.any(0)
    counts = counts[row_mask][:, column_mask]
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = Figure((0.6 + 0.5 * counts.shape[1], 0.6 + 0.35 * counts.shape[0]))
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for y, x in np.argwhere(counts).tolist():
        color = "white" if fractions[y, x] > 0.5 else "black"
        axes.text(x, y, str(counts[y, x]), ha="center", va="center", fontsize=8, color=color)
    axes.set_xticks(range(counts.shape[1]), np.array(columns)[column_mask], rotation=40, ha="right")
    axes.set_yticks(range(counts.shape[0]), np.array(labels)[row_mask])
    axes.set(xlabel="Predicted label of most of the act's words", ylabel="Reference")
    return figure


def _render_table(table: Table, colors: Mapping[str, str], defined_terms: set[str]) -> str:
    """Omit empty columns. Define each term that is not in `defined_terms`, and add it there."""
    columns = [i for i in range(len(table.header)) if any(row[i] for row in table.rows)]

    def render_row(cells: list[str], tag: str) -> str:
        texts = [escape(cell) for cell in cells]
        if color := colors.get(cells[0].rpartition(", ")[0]):
            texts[0] = f'<i style="background: {color}"></i>{texts[0]}'
        classes = [' class="text"' * (i < table.text_column_count) for i in range(len(cells))]
        content = "".join(f"<{tag}{classes[i]}>{texts[i]}</{tag}>" for i in columns)
        return f"<tr{' class="paper"' * cells[0].startswith('Paper:')}>{content}</tr>"

    terms = [table.header[i].partition(",")[0] for i in columns]
    terms += ["Paper" for row in table.rows if row[0].startswith("Paper:")]
    new_terms = [
        term for term in dict.fromkeys(terms) if term in _DEFINITIONS.keys() - defined_terms
    ]
    defined_terms.update(new_terms)
    definitions = "".join(
        f"<div><dt>{term}.</dt> <dd>{escape(_DEFINITIONS[term])}</dd></div>" for term in new_terms
    )
    body = render_row(table.header, "th") + "".join(render_row(row, "td") for row in table.rows)
    return f'<div class="wide" tabindex="0"><table>{body}</table></div><dl>{definitions}</dl>'


def _render_image(figure: Figure, alt_text: str) -> str:
    figure.savefig(svg := io.BytesIO(), format="svg", bbox_inches="tight")
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{escape(alt_text)}" src="data:image/svg+xml;base64,{data}">'


def _render_plots(tags: str, rows: Sequence[ResultRow], colors: Mapping[str, str]) -> Iterator[str]:
    def get_median_lag(row: ResultRow) -> float | None:
        return lag.median if (lag := row.lag["total"]) and row.commit != "offline" else None

    plots = {}
    if timed := [row for row in rows if row.commit == "offline" or row.lag["total"]]:
        plots["Error against lag"] = plot_errors(
            tags, timed, colors, "Median total lag, s", get_median_lag, lambda row: row.words
        )
    if any(row.word_error_rate is not None for row in rows):
        plots["Error against word errors"] = plot_errors(
            tags,
            rows,
            colors,
            "Word errors, %",
            lambda r: r.word_error_rate or 0,
            lambda r: r.commit,
        )
    for title, plot in plots.items():
        yield f"<figure><h2>{title}</h2>{_render_image(plot, title)}</figure>"


def render_report(title: str, tags: str, rows: Sequence[ResultRow]) -> str:
    colors, defined_terms = assign_system_colors(rows), set[str]()
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        parts = [
            f"<h1>{escape(title)}</h1><p>{escape(_INTRODUCTION)}</p>",
            f'<div class="plots">{"".join(_render_plots(tags, rows, colors))}</div>',
            "<p>Bars are 95% intervals. Total lag runs from the end of an act until it is "
            "committed. It includes recognition only where that was measured. Other terms are "
            "defined under the first table that uses them. Wide tables scroll horizontally.</p>",
            *(
                f"<h2>{escape(table.title)}</h2>{_render_table(table, colors, defined_terms)}"
                for table in build_summary_tables(tags, rows)
            ),
            "<h2>Classes and confusions</h2>",
        ]
        for index, row in enumerate(row for row in rows if row.acts):
            table = build_class_table(row)
            matrix = _render_image(_plot_confusion_matrix(row), "Confusion matrix")
            parts.append(
                f"<details{' open' * (index == 0)}><summary>{escape(table.title)}</summary>"
                f"{_render_table(table, {}, defined_terms)}"
                f'<div class="wide">{matrix}</div></details>'
            )
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_CSS}</style>"
    )
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
