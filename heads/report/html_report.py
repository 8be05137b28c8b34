"""A self-contained HTML report, with no script and no network resource."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from embedstore.heads.report import control_tables, tables, text_summary
from embedstore.heads.report.figures import ReportFigure
from embedstore.heads.report.formatting import ReportTable
from embedstore.heads.report.methods import build_methods_paragraph, list_references
from embedstore.heads.results.run import RunResult

_MAX_SHORT_CELL_LENGTH = 30  # characters; a longer cell gets a minimum width
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a202c; max-width: 64rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; line-height: 1.3; margin-bottom: .2rem }
h2, summary { font-size: 1.1rem; font-weight: 600 } h2, details { margin: 1.8rem 0 .3rem }
p { margin: .5rem 0; max-width: 48rem } .note, footer { color: #566173; font-size: .9rem }
footer { margin: 2rem 0 }
.opening { font-size: 1.1rem; background: #f3f7fb; padding: .4rem 1rem; margin: 1rem 0 }
.alarm { background: #fff5f5; border-left: 4px solid #c53030; padding: .6rem .9rem }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr));
  gap: 0 3rem }
figure { margin: 0 } svg { width: 100%; max-width: 29rem; height: auto }
.table { overflow-x: auto } table { border-collapse: collapse; font-size: .95rem;
  font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0;
  border-bottom: 1px solid #e2e8f0 }
.number { white-space: nowrap } .words { min-width: 15rem }
"""


def render_run_page(result: RunResult, figures: Sequence[ReportFigure]) -> str:
    """Return a run's report: its summary and scores first, and the exploration last."""
    body = [
        _render_note(f"Run {Path(result['run']).name}, finished {result['finished'][:10]}."),
        f'<div class="opening">{_render_paragraphs(text_summary.summarize_result(result))}</div>',
        _render_paragraphs([*text_summary.describe_details(result), *result["notes"]]),
        render_table(tables.build_headline_table(result)),
        _render_figures(figure for figure in figures if not figure.is_exploratory),
        *map(render_table, control_tables.build_recording_condition_tables(result)),
        *map(render_table, control_tables.build_control_tables(result)),
        *map(render_table, tables.build_participant_tables(result)),
        _render_methods(result),
        render_table(tables.build_model_selection_table(result)),
        _render_figures(figure for figure in figures if figure.is_exploratory),
    ]
    if candidates := tables.rank_candidates(result):
        table = _render_table_body(tables.build_exploration_table(result, candidates))
        body.append(f"<details><summary>Exploration: every candidate</summary>{table}</details>")
    return render_document(f"Predicting {result['target']['name']} from speech", [], body)


def render_document(title: str, paragraphs: Iterable[str], body: Iterable[str]) -> str:
    """Return a complete page. `title` and `paragraphs` are plain text, and `body` is HTML."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>"
        f"{_render_paragraphs(paragraphs)}{''.join(body)}"
        "<footer>Made by embedstore, a research tool and not a diagnostic device.</footer></html>"
    )


def render_table(table: ReportTable) -> str:
    return f"<h2>{escape(table.title)}</h2>{_render_table_body(table)}"


def _render_methods(result: RunResult) -> str:
    if not (methods := build_methods_paragraph(result)):
        return ""
    notes = [
        *list_references(result),
        "The run's paper/ directory has this text, the tables and the figures.",
    ]
    return f"<h2>Methods</h2>{_render_paragraphs([methods])}{''.join(map(_render_note, notes))}"


def _render_paragraphs(paragraphs: Iterable[str]) -> str:
    elements = []
    for text in paragraphs:
        css_class = "alarm" if isinstance(text, text_summary.ReportWarning) else ""
        elements.append(f'<p class="{css_class}">{escape(text)}</p>')
    return "".join(elements)


def _render_note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _render_figures(figures: Iterable[ReportFigure]) -> str:
    elements = [
        f"<figure><h2>{escape(figure.title)}</h2>{_render_note(figure.caption)}{figure.svg}</figure>"
        for figure in figures
    ]
    return f'<div class="figures">{"".join(elements)}</div>'


def _render_table_body(table: ReportTable) -> str:
    """Render the caption and the cells of `table`, without its title."""
    rows = _render_row("th", table.header) + "".join(_render_row("td", row) for row in table.rows)
    return (
        f'{_render_note(table.caption)}<div class="table" tabindex="0"><table>{rows}</table></div>'
    )


def _render_row(cell_tag: str, cells: Iterable[str]) -> str:
    elements = []
    for text in cells:
        if text.endswith("]"):  # a score with its interval, which must not wrap
            css_class = "number"
        else:
            css_class = "words" if len(text) > _MAX_SHORT_CELL_LENGTH else ""
        elements.append(f'<{cell_tag} class="{css_class}">{escape(text)}</{cell_tag}>')
    return f"<tr>{''.join(elements)}</tr>"
