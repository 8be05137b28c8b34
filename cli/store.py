"""`info` and `export`."""

from collections import defaultdict
from typing import Any

import click

import embedstore
from embedstore import defaults
from embedstore.cli.execution import report_result
from embedstore.cli.options import missing_option, option
from embedstore.cli.output import print_line, print_table
from embedstore.message_log import format_bytes, format_count, format_duration, format_values
from embedstore.store.results import (
    ExportResult,
    FeatureSetSummary,
    LabelSummary,
    SegmentsSummary,
    SourceSummary,
    StoreInfo,
)

_MAX_CLASS_NAME_LENGTH = 30


def _format_label_values(label: LabelSummary) -> str:
    if "classes" in label:
        return ", ".join(
            f"{name[:_MAX_CLASS_NAME_LENGTH]}: {counts['segments']} ({counts['speakers']})"
            for name, counts in label["classes"].items()
        )
    if "range" in label:
        return "{:g} to {:g}".format(*label["range"])
    return format_count(label["distinct"], "value")


def print_segment_summary(summary: SegmentsSummary) -> None:
    print_line(
        f"{format_count(summary['segments'], 'segment')}, "
        f"{format_count(summary['speakers'], 'speaker')}, "
        f"{format_duration(summary['audio_seconds'])} of audio"
    )
    rows = [
        (name, _format_label_values(label), label["missing"])
        for name, label in summary["labels"].items()
    ]
    if rows:
        print_table(("Label", "Classes: segments (speakers)", "Missing"), rows)


def _format_source_row(source: SourceSummary) -> list[str]:
    status = "" if source["finished"] else ", unfinished"
    return [source["name"], source["corpus"], f"{source['segments']}{status}", source["location"]]


def _format_coverage(segment_counts: dict[str, int]) -> str:
    """Format the segment count of each array, grouping layers with equal counts."""
    layers_by_group = defaultdict(list)
    for array_name, segment_count in segment_counts.items():
        kind, _, layer = array_name.partition("/")
        layers_by_group[kind, segment_count].append(layer)
    return "; ".join(
        f"{kind} {','.join(layers)}".strip() + f": {segment_count}"
        for (kind, segment_count), layers in layers_by_group.items()
    )


def _format_feature_set_row(feature_set: FeatureSetSummary) -> list[object]:
    return [
        feature_set["id"],
        feature_set["precision"],
        f"0-{feature_set['layers'] - 1}",
        feature_set["dim"],
        ", ".join(feature_set["formats"]),
        format_bytes(feature_set["bytes"]),
        _format_coverage(feature_set["coverage"]),
    ]


def _print_info(result: StoreInfo) -> None:
    print_line(
        f"{result['store']}: {format_bytes(result['bytes'])}, format version {result['format']}"
    )
    print_segment_summary(result)
    for name, codes in result["possible_missing_codes"].items():
        print_line(
            f"{name} contains {format_values(codes)}, which may mean a missing value. "
            "See --missing."
        )
    print_table(
        ("Source", "Kind", "Segments", "Location"), map(_format_source_row, result["sources"])
    )
    print_table(
        ("Feature set", "Precision", "Layers", "Width", "Format", "Size", "Segments covered"),
        map(_format_feature_set_row, result["feature_sets"]),
    )
    for feature_set in result["feature_sets"]:
        if feature_set["outdated"]:
            print_line(
                f"Warning: {feature_set['id']} is outdated and is not used. `extract` measures "
                "its features again, and `remove --model` deletes it.",
                to_stderr=True,
            )
        for error in feature_set["faults"]:
            print_line(f"Warning: {error}", to_stderr=True)


@click.command()
@click.argument("store")
@missing_option
@report_result(_print_info)
def info(**options: Any) -> StoreInfo:
    """Summarize the segments, labels and feature sets of STORE."""
    return embedstore.info(**options)


def _print_export(result: ExportResult) -> None:
    segments = format_count(result["segments"], "segment")
    arrays = format_count(len(result["arrays"]), "array")
    print_line(f"Wrote {segments} and {arrays} to {result['path']}.")


@click.command()
@click.argument("store")
@click.argument("out")
@option("--model", help="The feature set to export, if the store has several.")
@option("--layers", default=defaults.LAYERS, help="The layers to export, such as 6,8 or 0-3.")
@option(
    "--stats",
    show_default="all three; for CSV, mean",
    help="The statistics to export: any of mean,std,max.",
)
@missing_option
@option("--force", is_flag=True, help="Replace OUT if it exists.")
@report_result(_print_export)
def export(**options: Any) -> ExportResult:
    """Write segments and pooled vectors to OUT: .npz, .h5, .parquet or .csv."""
    return embedstore.export(**options)
