"""Sentences on the speakers and the audio that training and test sets could share."""

from collections.abc import Iterator

from embedstore.heads.results.run import RunResult
from embedstore.message_log import format_count


def describe_shared_audio(result: RunResult) -> Iterator[str]:
    """Yield a paragraph for the summary if any ids share audio."""
    shared = result.get("shared_audio")
    if not shared or not shared["speakers"]:
        return
    yield (
        f"{shared['speakers']:,} speaker ids have the same audio as another id. "
        f"{_describe_handling(result)}"
    )


def describe_unreadable_audio(result: RunResult) -> Iterator[str]:
    """Yield a caveat if some segments could be compared only by their vectors."""
    shared = result.get("shared_audio")
    if shared and shared["unreadable_segments"]:
        yield (
            f"The audio of {format_count(shared['unreadable_segments'], 'segment')} was "
            "unavailable, so only their features were compared to find copies under other ids, "
            "which misses trimmed and lossy ones."
        )


def describe_leakage_methods(result: RunResult) -> Iterator[str]:
    """Yield the sentences of the methods paragraph. They claim only what was checked."""
    if shared := result.get("shared_audio"):
        if shared["unreadable_segments"] < result["segments"]:
            yield (
                "Recordings were searched for the same audio under different speaker ids, by "
                "acoustic fingerprints and phase coherence."
            )
        yield from describe_unreadable_audio(result)
        if shared["speakers"]:
            yield f"Audio was shared by {shared['speakers']:,} ids. {_describe_handling(result)}"
        else:
            yield "No shared audio was found."
    if result["overlapping_speakers"]:
        yield f"Of the test speakers, {result['overlapping_speakers']} were also in training."
    else:
        yield "No speaker id was in both a training set and its test set."


def _describe_handling(result: RunResult) -> str:
    shared = result["shared_audio"]
    if shared["excluded_speakers"]:
        ids = format_count(shared["excluded_speakers"], "id")
        segments = format_count(shared["excluded_segments"], "segment")
        return (
            f"The split would have divided them, so {ids} with {segments} had to be left out of "
            "the held-out data."
        )
    groups = format_count(shared["groups"], "group")
    if result["split"] == "segment":
        return f"They formed {groups}, which a split by segment does not keep together."
    return f"They formed {groups}, and no split divided a group."
