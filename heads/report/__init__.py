"""A run's result as sentences, tables, figures, an HTML page, and files for a paper.

Only `figures` and `plots` import matplotlib. `formatting`, `text_summary` and the table modules
import no third-party library, because the command line imports them for `--help`.
"""
