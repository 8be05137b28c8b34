"""`label`, `import`, `verify`, `compact`, `remove` and `forget`."""

from collections.abc import Iterable
from typing import Any

import click

import embedstore
from embedstore.cli.execution import report_result
from embedstore.cli.options import (
    dates_option,
    device_option,
    exact_labels_option,
    missing_option,
    on_option,
    option,
    times_option,
)
from embedstore.cli.output import print_line
from embedstore.errors import EmbedstoreError
from embedstore.maintenance.results import (
    CompactResult,
    ForgetResult,
    ForgetUndoResult,
    ImportFeaturesResult,
    LabelResult,
    RemoveResult,
    VerifyResult,
)
from embedstore.message_log import format_bytes, format_count, format_values

_yes_option = option("--yes", is_flag=True, help="Do not ask for confirmation.")
_same_speakers_option = option(
    "--same-speakers", is_flag=True, help="An id with two sexes or far-apart ages is one person."
)


def print_label_changes(result: LabelResult) -> None:
    for name, segment_count in result["changed"].items():
        line = f"{name}: {format_count(segment_count, 'segment')} changed"
        if replaced_count := result["replaced"][name]:
            line += f", of which {replaced_count:,} had another value"
        print_line(line)


@click.command()
@click.argument("store")
@click.argument("table")
@on_option
@option("--where", help="The segments that the table describes, such as 'group == HC'.")
@dates_option
@times_option
@option("--clear-blanks", is_flag=True, help="Let a blank cell remove a label.")
@missing_option
@exact_labels_option
@_same_speakers_option
@report_result(print_label_changes)
def label(**options: Any) -> LabelResult:
    """Add or correct labels from TABLE, without audio or a model."""
    return embedstore.label(**options)


def print_import(result: ImportFeaturesResult) -> None:
    columns = format_count(len(result["columns"]), "column")
    segments = format_count(result["segments"], "segment")
    print_line(f"Imported {columns} for {segments}. Sweep them with --model {result['name']}.")


@click.command("import")
@click.argument("store")
@click.argument("table")
@option("--name", required=True, help="The name of the new feature set.")
@on_option
@option("--exclude", multiple=True, help="The columns that are not features: age,sex,diagnosis.")
@option(
    "--allow",
    multiple=True,
    help="The columns that are measured from the audio alone, even if they reproduce a target.",
)
@_same_speakers_option
@missing_option
@option("--force", is_flag=True, help="Replace an imported feature set of this name.")
@report_result(print_import)
def import_features(**options: Any) -> ImportFeaturesResult:
    """Create a feature set from the numbers in TABLE, such as text embeddings."""
    return embedstore.import_features(**options)


def _print_verification(result: VerifyResult) -> None:
    problems = result["problems"]
    for problem in problems:
        line = f"{problem['path']}: {problem['reason']}"
        if segment_ids := problem.get("segments"):
            line += f" (segments {format_values(segment_ids)})"
        print_line(line)
    print_line(
        f"Checked {format_count(result['files'], 'file')}: "
        f"{format_count(len(problems), 'problem')}."
    )
    if "repaired" in result:
        segments = format_count(result["encoded"], "segment")
        print_line(f"Repaired {len(result['repaired'])}, and encoded {segments}.")
    if problems:
        print_line(
            "If the store is a copy, finish copying it. --repair encodes vectors again from their "
            "audio. Restore other files from a backup; or delete them, run verify "
            "--accept-losses, and repeat the commands that created them."
        )


@click.command()
@click.argument("store")
@option("--repair", is_flag=True, help="Encode the segments of corrupt or missing parts again.")
@option("--accept-losses", is_flag=True, help="Stop reporting the files that are missing.")
@device_option
@report_result(_print_verification)
def verify(**options: Any) -> VerifyResult:
    """Check every file of STORE against its checksum."""
    return embedstore.verify(**options)


def _print_compaction(result: CompactResult) -> None:
    before, after = (
        f"{format_count(usage['parts'], 'part')}, {format_bytes(usage['bytes'])}"
        for usage in (result["before"], result["after"])
    )
    print_line(f"Before: {before}. Now: {after}, in {result['format']}.")


@click.command()
@click.argument("store")
@option(
    "--format", type=click.Choice(["zarr", "hdf5"]), help="Convert all vectors to this file format."
)
@report_result(_print_compaction)
def compact(**options: Any) -> CompactResult:
    """Merge small parts, and delete the vectors that no segment uses."""
    return embedstore.compact(**options)


def _confirm_deletion(consequences: Iterable[str], *, is_confirmed: bool) -> None:
    """Print `consequences`, and raise EmbedstoreError unless the user confirms."""
    for line in consequences:
        print_line(line, to_stderr=True)
    try:
        if is_confirmed or click.confirm("Delete permanently?", err=True):
            return
    except click.Abort:
        print_line(to_stderr=True)
    raise EmbedstoreError("Nothing was deleted. To delete without confirmation, pass --yes.")


@click.command()
@click.argument("store")
@option("--model", multiple=True, help="A feature set to delete, as `info` names it.")
@option("--run", multiple=True, help="A run to delete, as `runs` names it.")
@_yes_option
@report_result(lambda result: print_line(f"Removed {format_bytes(result['bytes'])}."))
def remove(yes: bool = False, **options: Any) -> RemoveResult:
    """Delete feature sets or runs."""
    plan = embedstore.remove(**options)
    if plan["done"]:
        return plan
    _confirm_deletion((f"This deletes {item}." for item in plan["removes"]), is_confirmed=yes)
    return embedstore.remove(**options, yes=True)


def _describe_forget_plan(plan: ForgetResult) -> list[str]:
    lines = [
        f"This deletes the {format_count(plan['segments'], 'segment')} of {plan['speaker']!r}, "
        "with their labels, vectors, frames, stored audio and search entries, and the "
        "intermediate files of unfinished runs."
    ]
    consequences = [
        (plan["other_ids"], "It deletes the same audio under the ids"),
        (
            plan["shared_audio_ids"],
            "It keeps these ids, which share audio with the speaker; forget them too if they are "
            "the same person",
        ),
        (plan["runs"], "It deletes their predictions from"),
        (
            plan["deleted_results"],
            "It deletes results that are corrupt, or whose classes identify them",
        ),
        (plan["deleted_models"], "It deletes the models that contain their vectors or labels, in"),
        (plan["trained_on"], "It keeps these runs, which were trained on them; train them again"),
        (
            plan["tuned_feature_sets"],
            "It keeps these feature sets, whose encoders were fine-tuned on the speaker",
        ),
    ]
    for names, consequence in consequences:
        if names:
            lines.append(f"{consequence}: {', '.join(names)}")
    if plan["source_files"]:
        lines.append(
            f"It leaves the source files ({format_values(plan['source_files'], 3)}), exports, "
            "backups and runs outside the store to you."
        )
    return lines


def _print_forget(result: ForgetResult | ForgetUndoResult) -> None:
    if result.get("undone"):
        print_line(f"`extract` may add {result['speaker']!r} again.")
    else:
        print_line(f"Forgot {result['speaker']!r}.")


@click.command()
@click.argument("store")
@option("--speaker", required=True, help="The id of the person who withdrew their consent.")
@_yes_option
@option("--undo", is_flag=True, help="Let a later extract add this speaker again.")
@report_result(_print_forget)
def forget(yes: bool = False, **options: Any) -> ForgetResult | ForgetUndoResult:
    """Delete all data of one person from STORE, and exclude them from later extractions."""
    plan = embedstore.forget(**options)
    if "undone" in plan or plan["done"]:
        return plan
    _confirm_deletion(_describe_forget_plan(plan), is_confirmed=yes)
    return embedstore.forget(**options, yes=True)
